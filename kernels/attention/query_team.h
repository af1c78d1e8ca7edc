// Sums of dQ lie in the order of the team that adds to them, so their reader has the same team.
#pragma once

namespace attention {

template <int Waves, int Queries>
using QueryTeamOf = pk::Team<pk::min(Waves, Queries / 16), Waves / pk::min(Waves, Queries / 16)>;

}  // namespace attention
