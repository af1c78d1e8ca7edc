// Rotary position embedding, in fp32. A thread takes two runs of one head's features.
//
// Config: Element, Angle, Position; interleaved; width, a run's elements: a whole vector where everything is
// aligned to that, or else 1.
#pragma once
#include "attention/rotary.h"
#include "lib/short_run.h"

namespace attention {

template <class C> struct Rope {
  using Element = typename C::Element;
  using Angle = typename C::Angle;
  using Position = typename C::Position;
  using Shared = pk::NoShared;
  static constexpr int threads = 256, resident = 1;
  using Runs = RotaryRuns<C::width, C::interleaved>;

  struct Args {
    PK_FIELDS(
      pk::Tensor<const Element, 4> x;           // [B, T, H, D]
      pk::Tensor<const Angle, 2> cos, sin;      // [P, R / 2]
      pk::Tensor<const Position, 2> positions;  // [B, T]; optional
      pk::Tensor<Element, 4> y;
      float direction;  // -1 rotates back, which is the gradient
    )
    static constexpr bool pk_starts_early = true;
  };

  static PK_DEVICE void run(const Args& args, Shared&) {
    pk::await_earlier_kernels();
    const pk::uint32 tokens = args.x.size[1], size = args.x.size[3], pairs = args.cos.size[1];
    const pk::uint32 per_head = pk::ceil_div<pk::uint32>(size, 2 * C::width), per_token = per_head * args.x.size[2];
    const int batch = pk::block_index() / tokens, token = pk::block_index() % tokens;
    const pk::int64 position = args.positions.data ? *args.positions.at(batch, token) : token;
    const bool is_known = position >= 0 && position < args.cos.size[0];

    for (pk::uint32 item = pk::thread_index(); item < per_token; item += pk::block_size()) {
      const pk::uint32 head = item / per_head, pair = item % per_head * C::width;
      const auto [rotates, first, second] = Runs(pair, pairs);
      float values[2 * C::width] = {}, cos[C::width], sin[C::width];
      pk::load_run<C::width>(values, args.x.at(batch, token, head, first));
      if (second < size) pk::load_run<C::width>(values + C::width, args.x.at(batch, token, head, second));

      if (!is_known) {
        PK_UNROLL for (float& value : values) value = pk::not_a_number();
      } else if (rotates) {
        pk::load_run<C::width>(cos, args.cos.at(position, pair));
        pk::load_run<C::width>(sin, args.sin.at(position, pair));
        PK_UNROLL for (int i = 0; i < C::width; ++i) Runs::rotate(values, i, cos[i], sin[i] * args.direction);
      }
      pk::store_run<C::width>(args.y.at(batch, token, head, first), values);
      if (second < size) pk::store_run<C::width>(args.y.at(batch, token, head, second), values + C::width);
    }
  }
};

}  // namespace attention
