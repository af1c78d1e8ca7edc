// For kernels that are short of registers.
#pragma once

namespace pk {

// Has the tiles worked out here, and makes the compiler forget how. It can then neither put off their last additions,
// nor keep what it once made of them for a later use. No instruction comes of this.
template <class TeamType, class... Tiles> PK_DEVICE void settle(const TeamType& team, Tiles&... tiles) {
  const auto hide = [](float& x, Position) { x = bit_cast<float>(opaque(bit_cast<uint32>(x))); };
  (team.for_each(tiles, hide), ...);
}

}  // namespace pk
