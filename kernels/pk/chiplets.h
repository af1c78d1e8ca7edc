// Some GPUs deal blocks in turn to several chiplets, each with a cache of its own. Provisional.
#pragma once

namespace pk {

constexpr int chiplets = PK_CHIPLETS;

// Renumbers `count` jobs, so that each run of Run consecutive new numbers is on one chiplet and shares its cache.
template <int Run> PK_DEVICE uint32 by_chiplet(uint32 number, uint32 count) {
  constexpr uint32 round = chiplets * Run;
  if (chiplets == 1 || Run == 1 || number >= count / round * round) return number;
  return number / round * round + number % chiplets * Run + number % round / chiplets;
}

}  // namespace pk
