// Counts the cycles that a block's accesses to shared memory would take on 32 banks of 4 bytes.
// Lanes go in the groups that AMD documents for CDNA 3; within a group, distinct words of one bank take turns.
#pragma once
#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <set>
#include <tuple>
#include <vector>

namespace pk::host {

// portakern/inspection/banks.py reads this. The indices are whether it is a write, and the bytes of an access.
struct BankTotals {
  std::atomic<long long> least[2][17], taken[2][17];
};

class BankCounter {
 public:
  // Between two meetings of a wave, each lane's n-th access of one kind belongs to the same instruction.
  void note(int wave, int lane, int meetings, int offset, int bytes, bool writes) {
    offsets_[{wave, meetings, bytes, writes}][lane].push_back(offset);
  }

  void add_to(BankTotals& totals) {
    for (const auto& [key, lanes] : offsets_) {
      const auto [wave, meetings, bytes, writes] = key;
      std::map<std::pair<int, int>, std::array<std::set<int>, banks>> words;  // by instruction and group
      for (int lane = 0; lane < int(lanes.size()); ++lane)
        for (int n = 0; n < int(lanes[lane].size()); ++n)
          for (int word = lanes[lane][n] / 4; 4 * word < lanes[lane][n] + bytes; ++word)
            words[{n, group(lane, bytes, writes)}][word % banks].insert(word);
      for (const auto& [_, by_bank] : words) {
        std::size_t most = 0;
        for (const auto& bank : by_bank) most = std::max(most, bank.size());
        totals.least[writes][bytes] += 1, totals.taken[writes][bytes] += most;
      }
    }
    offsets_.clear();
  }

 private:
  static constexpr int banks = 32;

  // A 16-byte read serves lanes 0-3 with 20-23, 4-7 with 16-19, and so on. The others serve neighbours.
  static int group(int lane, int bytes, bool writes) {
    if (bytes == 16 && !writes) return (lane & 16 ? lane ^ 20 : lane) / 4;
    return lane / (4 * banks / std::max(bytes, 4));
  }

  std::map<std::tuple<int, int, int, bool>, std::array<std::vector<int>, 64>> offsets_;
};

}  // namespace pk::host
