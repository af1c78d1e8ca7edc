// What a GPU must get right before a lowering is trusted on it: the ops' ways of loading, multiplying and writing.
// It is one kernel, so that it costs one compilation. The grid's second axis chooses the part.
//
// Parameters: SIDE, the rows of b's tiles and half the bytes of their depth.
#include <portakern.h>

using Team = pk::Team<4>;
constexpr int rows = 16 * Team::waves, side = SIDE;

template <class T> struct Products {
  using Total = pk::Sum<T>;
  static constexpr bool is_float = sizeof(T) == 2;
  static constexpr int depth = 2 * side / sizeof(T), least_depth = 32 / sizeof(T);
  using Left = pk::SharedTile<T, rows, depth>;
  using Right = pk::SharedTile<T, side, depth>;
  using Pipeline = pk::Pipeline<Team, pk::Ring<Left, 2>, pk::Ring<Right, 2>>;

  struct Args {
    pk::Source<Left, 2> a;     // [M, K]
    pk::Source<Right, 2> b;    // [N, K], with N up to `side`
    pk::Tensor<Total, 3> out;  // [2, M, N]
  };

  // Small tiles are there to compile quickly, and a team's write is much code.
  template <class Tile, class F> static PK_DEVICE void write(Team& team, pk::View<Total> to, Tile& tile, F f) {
    if constexpr (side > 16) team.write(to, tile, f);
    else
      team.for_each(tile, [&](Total x, pk::Position at) {
        if (at.row < to.rows && at.col < to.cols) *to.at(at.row, at.col) = f(x, at);
      });
  }

  // out[0] is a b^T. A tile's `part` is the same over the least depth, which takes the shallowest instruction.
  // For integers, out[1] is the last part. For floats, it is each part times b's tile, summed, plus out[0]'s row sums.
  static PK_DEVICE void run(const Args& args, const pk::Jobs& jobs, Pipeline& pipeline) {
    const int steps = pk::ceil_div(args.a.size(1), depth);
    const auto first_row = [](int number) { return number * rows; };
    const auto loads = [&](int row) {
      return pk::loads(args.a.tile_at(row, 0).across(steps), args.b.tile_at(0, 0).across(steps));
    };
    pipeline.run(jobs, first_row, loads, [&](int row, Team& team, auto a, auto b) {
      Team::Tile<Total, rows, side> whole = {}, part = {};
      Team::Sums<T, rows, side> chained = {};
      PK_ROLLED for (int step = 0; step < steps; ++step) {
        pk::acquire(a, b);
        team.mma(whole, a.tile(), pk::transposed(b.tile()));
        team.multiply_part<0, least_depth>(part, a.tile(), pk::transposed(b.tile()));
        team.wait(whole, part);
        if constexpr (is_float) {
          Team::Operand<T, rows, side> rounded;
          team.to_operand(rounded, part);
          team.mma(chained, rounded, b.tile());
          team.wait(chained);
        }
        pk::release(a, b);
      }

      const auto same = [](Total x, pk::Position) { return x; };
      write(team, args.out.matrix(0).from(row, 0), whole, same);
      const auto second = args.out.matrix(1).from(row, 0);
      if constexpr (is_float) {
        Team::PerRow<rows> sums;
        team.for_each(whole, [&](float x, pk::Position at) { sums[at] += x; });
        team.reduce_rows(sums, pk::Add{});
        write(team, second, chained, [&](float x, pk::Position at) { return x + sums[at]; });
      } else {
        write(team, second, part, same);
      }
    });
  }
};

struct Copy {
  static constexpr int most_rows = 8, stride = 320;

  struct Args {
    pk::Tensor<const int, 2> from;  // at most that large
    int* reversed;                  // gets its elements in reverse order
  };

  static PK_DEVICE void run(const Args& args, int* words) {
    const int height = args.from.size[0], width = args.from.size[1];
    pk::memcpy_async(words, stride, args.from.data, args.from.stride[0], height, width);
    pk::memcpy_commit();
    pk::memcpy_wait();
    for (int i = pk::thread_index(); i < height * width; i += pk::block_size())
      args.reversed[height * width - 1 - i] = words[i / width * stride + i % width];
  }
};

struct Args {
  Products<pk::half>::Args f16;
  Products<pk::bfloat16>::Args bf16;
  Products<pk::int8>::Args i8;
  Copy::Args copy;
  pk::Jobs jobs;
};

union Parts {
  Products<pk::half>::Pipeline f16;
  Products<pk::bfloat16>::Pipeline bf16;
  Products<pk::int8>::Pipeline i8;
  int words[Copy::most_rows * Copy::stride];
};

// At the far end, where an address needs all of its bits.
struct Shared {
  pk::uint8 unused[(pk::shared_limit - sizeof(Parts)) / alignof(Parts) * alignof(Parts)];
  Parts parts;
};

PK_KERNEL(known_answers, Args, Shared, Products<pk::half>::Pipeline::threads, 1) {
  switch (pk::block_index(1)) {
    case 0: return Products<pk::half>::run(args.f16, args.jobs, shared.parts.f16);
    case 1: return Products<pk::bfloat16>::run(args.bf16, args.jobs, shared.parts.bf16);
    case 2: return Products<pk::int8>::run(args.i8, args.jobs, shared.parts.i8);
    default: if (pk::block_index() == 0) Copy::run(args.copy, shared.parts.words);
  }
}
