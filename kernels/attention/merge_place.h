// Where a thread of a merge works. Neighbouring lanes share a row, which is one head of one token.
#pragma once

namespace attention {

struct MergePlace {
  int batch, head, token, lane;
  bool is_spare;  // it only fills the last block, and takes the last row again so that its wave stays whole

  // A block's threads past the first `places` have the same places as those.
  template <class T>
  static PK_DEVICE MergePlace among(const pk::Tensor<T, 3>& rows, int log2_lanes, pk::uint32 places) {
    const pk::int64 thread = pk::int64(pk::block_index()) * places + pk::thread_index() % places;
    const pk::uint32 heads = rows.size[1], tokens = rows.size[2], last = rows.size[0] * heads * tokens - 1;
    const pk::uint32 wanted = thread >> log2_lanes, row = pk::min(wanted, last);
    return {int(row / heads / tokens), int(row % heads), int(row / heads % tokens),
            int(thread & ((1 << log2_lanes) - 1)), wanted > last};
  }

  template <class T, int Rank, class... Index> PK_DEVICE T* in(const pk::Tensor<T, Rank>& x, Index... index) const {
    return x.at(batch, head, token, index...);
  }
};

}  // namespace attention
