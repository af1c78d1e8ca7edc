// The sequences of a packed batch, and the tiles that they are cut into.
#pragma once

namespace pk {

// Cuts `total` rows into parts at the offsets. The first and the last part belong to no sequence.
// The offsets were never checked, so they are clamped.
template <class Offset> struct PackedBatch {
  const Tensor<const Offset, 1>& offsets;
  int total;

  PK_DEVICE int count() const { return int(offsets.size[0]) + 1; }
  PK_DEVICE int begin(int part) const {
    return part == 0 ? 0 : part == count() ? total : int(clamp<Offset>(*offsets.at(part - 1), 0, total));
  }
  PK_DEVICE int size(int part) const { return max(begin(part + 1) - begin(part), 0); }

  // Leaving a spare slot for each part makes its first slot known without a sum over the earlier ones.
  PK_DEVICE int part_of_slot(int slot, int tile_rows, int repeats) const {
    int low = 0, high = count() - 1;
    while (low < high) {
      const int middle = (low + high + 1) / 2;
      if (begin(middle) * repeats / tile_rows + middle <= slot) low = middle;
      else high = middle - 1;
    }
    return low;
  }
};

}  // namespace pk
