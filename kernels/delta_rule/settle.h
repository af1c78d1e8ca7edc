// For kernels that are short of registers.
#pragma once

namespace delta_rule {

// Has the tiles worked out here, and makes the compiler forget how. It can then neither put off their last additions,
// nor keep what it once made of them for a later use. No instruction comes of this.
template <class Team, class... Tiles> PK_DEVICE void settle(const Team& team, Tiles&... tiles) {
  const auto hide = [](float& x, pk::Position) { x = pk::bit_cast<float>(pk::opaque(pk::bit_cast<pk::uint32>(x))); };
  (team.for_each(tiles, hide), ...);
}

}  // namespace delta_rule
