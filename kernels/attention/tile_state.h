// What a mask does to one tile of scores.
#pragma once

namespace attention {

constexpr int shows_a_key = 1, changes_a_score = 2;

}  // namespace attention
