// Lists the rows that count, in their own order, and then the ignored ones. A block places one share of the rows.
//
// Config: Target.
#pragma once

namespace linear_loss {

template <class C> struct Order {
  static constexpr int threads = 256, resident = 1, waves = threads / pk::wave_size;

  struct Args {
    PK_FIELDS(
      pk::Tensor<const typename C::Target, 1> targets;
      pk::int64 ignored;
      int *order, *count;
      int share;
    )
    static constexpr bool pk_starts_early = true;
  };

  struct Shared { int of_wave[waves]; };
  struct Scan { int before, total; };

  static PK_DEVICE Scan scan(int mine, Shared& shared) {
    const int lane = pk::lane_index(), wave = pk::wave_index();
    int through = mine;
    PK_UNROLL for (int step = 1; step < pk::wave_size; step *= 2) {
      const int below = pk::shuffle(through, pk::max(lane - step, 0));
      if (lane >= step) through += below;
    }
    pk::sync_block();  // the last scan's are read
    if (lane == pk::wave_size - 1) shared.of_wave[wave] = through;
    pk::sync_block();
    Scan result = {through - mine, 0};
    PK_UNROLL for (int w = 0; w < waves; ++w)
      result.before += w < wave ? shared.of_wave[w] : 0, result.total += shared.of_wave[w];
    return result;
  }

  static PK_DEVICE void run(const Args& args, Shared& shared) {
    pk::await_earlier_kernels();
    const int rows = args.targets.size[0], begin = pk::block_index() * args.share;
    const int end = pk::min(begin + args.share, rows);
    const auto counts = [&](int row) { return *args.targets.at(row) != args.ignored; };
    int earlier = 0;
    for (int row = pk::thread_index(); row < begin; row += threads) earlier += counts(row);
    earlier = scan(earlier, shared).total;
    PK_ROLLED for (int first = begin; first < end; first += threads) {
      const int row = first + pk::thread_index();
      const bool is_live = row < end && counts(row);
      const Scan live = scan(is_live, shared);
      const int place = earlier + live.before;
      if (row < end) args.order[is_live ? place : rows - 1 - (row - place)] = row;
      earlier += live.total;
    }
    if (end == rows && pk::thread_index() == 0) *args.count = earlier;
  }
};

}  // namespace linear_loss
