// The main loop of a matrix product, with pluggable factors and epilogue. A job computes one tile of the result.
#pragma once
#include "lib/dealt_factor.h"
#include "lib/factors.h"
#include "lib/groups.h"

namespace pk {

// The tile whose corner is at (row, col), summed over `steps` steps along K.
struct ProductJob {
  int row, col, split, first_step, steps;
};

// One whose rows belong to a group, which has a right factor of its own. See lib/groups.h.
struct GroupedJob : ProductJob { int group, rows; };

namespace detail {

PK_DEVICE int group_of(const ProductJob&) { return 0; }
PK_DEVICE int group_of(const GroupedJob& job) { return job.group; }

// Both factors' values load first. A copy of a few scales between them would hold the second up.
template <class A, class... MoreA, class B, class... MoreB>
PK_DEVICE RingList<A, B, MoreA..., MoreB...> in_order(RingList<A, MoreA...>, RingList<B, MoreB...>);
template <class A> PK_DEVICE A in_order(A, RingList<>);
template <class B> PK_DEVICE B in_order(RingList<>, B);

// One factor's rings among those: its first, and from Rest on its others.
template <class Readers, int First, int Rest> struct OwnRings {
  Readers all;
  template <int N> PK_DEVICE decltype(auto) tile() const { return all.template tile<N == 0 ? First : Rest + N - 1>(); }
};

// The rings all move on together, so they share the first one's barriers.
template <class TeamType, class Rings> struct PipelineOver;
template <class TeamType, class First, class... Rest> struct PipelineOver<TeamType, RingList<First, Rest...>> {
  using type = Pipeline<TeamType, First, Ring<typename Rest::Tile, Rest::stages, true>...>;
};

template <class PipelineType, class Buffers> struct ProductMemory {
  Buffers buffers;
  PipelineType pipeline;
};
template <class PipelineType> struct ProductMemory<PipelineType, NoShared> { PipelineType pipeline; };

}  // namespace detail

// A kernel's Shared, or part of it. lib/factors.h has the kinds of Left and Right.
// If Compensated, a sum of floats keeps what rounding takes from it at each step, for twice the registers.
template <class TeamType, class Left, class Right, bool Compensated = false> class Product {
  static_assert(Left::depth == Right::depth, "both factors' steps must be equally deep");
  static_assert(Right::planes == 1, "planes are for the left factor");
  static_assert(!(Left::converts && Right::converts), "only one factor may be decoded");
  static constexpr bool has_blocks = Left::block != 0 || Right::block != 0;
  static constexpr int held = (has_blocks ? 3 : Left::planes) * Left::lines * Right::lines / TeamType::threads;
  using Rings = decltype(detail::in_order(typename Left::Rings{}, typename Right::Rings{}));
  using PipelineType = typename detail::PipelineOver<Holding<TeamType, held>, Rings>::type;

 public:
  static constexpr int rows = Left::lines, cols = Right::lines, depth = Left::depth, threads = PipelineType::threads;
  using Sums = Select<Right::has_depth_along_rows, TileOf<TeamType, Sum<typename Left::Element>, rows, cols>,
                      SumsOf<TeamType, typename Left::Element, rows, cols>>;
  using Floats = TileOf<TeamType, float, rows, cols>;
  using LeftSource = typename Left::Source;
  using RightSource = typename Right::Source;

  // There are `splits` jobs for each tile, which share K.
  // Jobs sweep a band of rows column by column, so that those running together share their factors in the cache.
  static PK_DEVICE ProductJob job(uint32 number, const LeftSource& a, const RightSource& b, uint32 splits = 1) {
    return job(number, ceil_div(Left::all_lines(a), +rows), Right::all_lines(b), Right::all_depth(b), splits);
  }

  // The same, for a result that is `down` tiles high.
  static PK_DEVICE ProductJob job(uint32 number, uint32 down, int all_cols, int all_depth, uint32 splits = 1) {
    constexpr uint32 band = 2048 / rows;
    const uint32 across = ceil_div(all_cols, +cols);
    number = by_chiplet<64>(number, down * across * splits);  // about as many as a chiplet runs at once
    const uint32 tile = number / splits, split = number % splits, steps = ceil_div(all_depth, +depth);
    const uint32 first = tile / (band * across) * band, within = tile - first * across;
    const uint32 height = min(+band, down - first);
    const int begin = steps * split / splits, end = steps * (split + 1) / splits;
    return {int(first + within % height) * rows, int(within / height) * cols, int(split), begin, end - begin};
  }

  // The same for rows in groups. Each of group_tile()'s slots has a job for each tile across.
  template <class Offsets>
  static PK_DEVICE GroupedJob grouped_job(uint32 number, const Jobs& jobs, const Offsets& offsets, int all_rows,
                                          int all_cols, int all_depth) {
    ProductJob own = job(number, jobs.count / ceil_div(all_cols, +cols), all_cols, all_depth);
    const GroupTile tile = group_tile(offsets, all_rows, rows, own.row / rows);
    own.row = tile.row, own.steps = tile.group < 0 ? 0 : own.steps;
    return {own, tile.group, tile.rows};
  }

  // Calls epilogue(job, team, multiply) for each of this block's jobs. It must call multiply() once, which gives the
  // job's tile of a b^T: Sums, or with planes or block scales, Floats. What it loads before that arrives meanwhile.
  template <class Epilogue>
  PK_DEVICE void run(const Jobs& jobs, const LeftSource& a, const RightSource& b, Epilogue epilogue) {
    run(jobs, [&](int number) { return job(number, a, b); }, a, b, epilogue);
  }

  // The same for jobs of the kernel's own: describe(number) gives a struct that has a ProductJob's fields.
  template <class Describe, class Epilogue>
  PK_DEVICE void run(const Jobs& jobs, Describe describe, const LeftSource& a, const RightSource& b,
                     Epilogue epilogue) {
    const auto walks = [&](const auto& job) {
      const int k = job.first_step * depth;
      if constexpr (Left::converts) return Right::load(b, job.col, k, job.steps, [](auto x) { return loads(x); });
      else
        return Left::load(a, job.row, k, job.steps, [&](auto left, auto... more_left) {
          if constexpr (Right::converts) return loads(left);
          else
            return Right::load(b, job.col, k, job.steps, [&](auto right, auto... more_right) {
              return loads(left, right, more_left..., more_right...);
            });
        });
    };
    uint32 conversions = 0;
    memory_.pipeline.run(jobs, describe, walks, [&](const auto& job, TeamType& team, auto... rings) {
      Sums sums[Left::planes] = {};
      Floats total = {};
      epilogue(job, team, [&]() -> const auto& {
        if constexpr (Right::converts) add_converted(team, sums[0], together(rings...), b, job, conversions);
        else if constexpr (Left::converts) add_dealt(team, sums[0], together(rings...), a, job);
        else if constexpr (has_blocks) add_blocks(team, total, together(rings...), job.steps);
        else if constexpr (Compensated) add_compensated(team, sums[0], together(rings...), job.steps);
        else add_rows(team, sums, total, together(rings...), job.steps);
        if constexpr (has_blocks || Left::planes == 2) return total;
        else return sums[0];
      });
    });
  }

 private:
  template <class Readers> static PK_DEVICE detail::OwnRings<Readers, 0, 2> left_of(Readers rings) { return {rings}; }
  template <class Readers> static PK_DEVICE auto right_of(Readers rings) {
    return detail::OwnRings<Readers, 1, 1 + Left::Rings::count>{rings};
  }

  // Calls f(sums, left, right) for each plane.
  template <class Readers, class F>
  static PK_DEVICE void for_each_plane(Sums (&sums)[Left::planes], Readers rings, F f) {
    repeat<Left::planes>([&](auto plane) {
      f(sums[plane], Left::template matrix<Side::left, decltype(plane)::value>(left_of(rings)),
        Right::template matrix<Side::right, 0>(right_of(rings)));
    });
  }

  // All the steps add to one sum for each plane.
  template <class Readers>
  static PK_DEVICE void add_rows(TeamType& team, Sums (&sums)[Left::planes], Floats& total, Readers rings, int steps) {
    software_pipeline(team, steps, stage(sums, rings, [&] {
      for_each_plane(sums, rings, [&](Sums& sum, const auto& a, const auto& b) { team.mma(sum, a, b); });
    }));
    if constexpr (Left::planes == 2) {  // over a whole row, the planes' sum would overflow int32
      team.for_each(total, sums[0], [](float& x, int low, Position) { x = float(low); });
      team.for_each(total, sums[1], [](float& x, int high, Position) { x = fma(128.0f, float(high), x); });
    }
  }

  // Each step adds to what the sum has not taken yet, so terms far smaller than the sum still count.
  template <class Readers> static PK_DEVICE void add_compensated(TeamType& team, Sums& sum, Readers rings, int steps) {
    Sums rest[1] = {};
    for (int step = 0; step < steps; ++step) {
      software_pipeline(team, 1, stage(rest, rings, [&] {
        for_each_plane(rest, rings, [&](Sums& part, const auto& a, const auto& b) { team.mma(part, a, b); });
      }));
      team.for_each(sum, rest[0], [](float& x, float& part, Position) {
        const float before = x;
        x += part;
        part = abs(x) < infinity() ? part - (x - before) : 0.0f;
      });
    }
  }

  // Block scales cut a step into parts, within which they hold and sums are exact.
  static constexpr int part = power_of_two_in(Left::block | Right::block | depth, depth);

  struct Part {
    Sums result[Left::planes];
    PerRowOf<TeamType, rows> row_scales;
  };

  template <class F, class Readers> static PK_DEVICE float scale_of(Readers rings, int line, int number) {
    if constexpr (F::block == 0) return 1.0f;
    else return F::scale(rings, line, number * part);
  }

  template <class Readers> static PK_DEVICE void add_blocks(TeamType& team, Floats& total, Readers rings, int steps) {
    const auto start = [&](Part& mine, auto number) {
      for_each_plane(mine.result, rings, [&](Sums& sum, const auto& a, const auto& b) {
        team.template multiply_part<decltype(number)::value * part, part>(sum, a, b);
      });
    };
    const auto note_scales = [&](Part& mine, auto number) {
      team.for_each_row(mine.row_scales,
                        [&](Position at) { mine.row_scales[at] = scale_of<Left>(left_of(rings), at.row, number); });
    };
    const auto add = [&](Part& mine, auto number) {
      if constexpr (Left::planes == 2)
        team.for_each(mine.result[0], mine.result[1], [](int& low, int high, Position) { low += 128 * high; });
      team.for_each(total, mine.result[0], [&](float& x, int sum, Position at) {
        x = fma(float(sum) * scale_of<Right>(right_of(rings), at.col, number), mine.row_scales[at], x);
      });
    };
    // A part of 32 is so short that a second one's registers are better spent on a wider tile.
    constexpr InParts<depth / part, (Left::planes == 1 && part > 32), Right::block != 0> in_parts;
    software_pipeline<Part>(team, steps, in_parts, rings, start, note_scales, add);
  }

  template <class Readers, class Job>
  PK_DEVICE void add_converted(TeamType& team, Sums& sum, Readers rings, const RightSource& b, const Job& job,
                               uint32& conversions) {
    const auto newest = [&]() -> auto& { return memory_.buffers[conversions % 2]; };
    typename Right::template Decoder<TeamType::threads> decoder(b.group(detail::group_of(job)), job.col);
    if (job.steps > 0) decoder.fetch(job.first_step * depth);
    const auto convert = [&](int step) {
      ++conversions;
      const int k = (job.first_step + step) * depth;
      decoder.store(newest(), k);
      if (step + 1 < job.steps) decoder.fetch(k + depth);
    };
    const auto multiply = stage(sum, rings, [&] {
      team.mma(sum, Left::template matrix<Side::left, 0>(left_of(rings)), newest());
    });
    software_pipeline(team, job.steps, no_stage, convert, multiply.after([&](bool) { team.sync(); }));
  }

  template <class Readers, class Job>
  static PK_DEVICE void add_dealt(TeamType& team, Sums& sum, Readers rings, const LeftSource& a, const Job& job) {
    constexpr int width = depth / Left::parts;
    typename Left::template Decoder<TeamType> decoder(team, a, detail::group_of(job), job.row);
    if (job.steps > 0) decoder.start(job.first_step * depth);
    OperandOf<TeamType, typename Left::Element, rows, depth> operand;
    const auto decode = [&](int step, auto part) {
      decoder.template deal<decltype(part)::value>(team, operand, (job.first_step + step) * depth);
    };
    software_pipeline<Left::parts>(team, job.steps, sum, rings, decode, [&](auto part) {
      team.template mma_part<decltype(part)::value * width, width>(sum, operand,
                                                                   Right::template matrix<Side::right, 0>(rings));
    });
  }

  detail::ProductMemory<PipelineType, typename Right::Shared> memory_;
};

}  // namespace pk
