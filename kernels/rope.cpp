// Rotary position embedding, in fp32. A thread takes two runs of one head's features.
//
// Parameters: ELEMENT, ANGLE, POSITION; INTERLEAVED; WIDTH, a run's elements: a whole vector where everything is
// aligned to that, or else 1.
#include <portakern.h>

#include "rotation.h"
#include "short_run.h"

struct Args {
  pk::Tensor<const ELEMENT, 4> x;           // [B, T, H, D]
  pk::Tensor<const ANGLE, 2> cos, sin;      // [P, R / 2]
  pk::Tensor<const POSITION, 2> positions;  // [B, T]; optional
  pk::Tensor<ELEMENT, 4> y;
  float direction;  // -1 rotates back, which is the gradient
};

PK_KERNEL(rope, Args, pk::NoShared, 256, 1) {
  const pk::uint32 tokens = args.x.size[1], size = args.x.size[3], pairs = args.cos.size[1];
  const pk::uint32 per_head = pk::ceil_div<pk::uint32>(size, 2 * WIDTH), per_token = per_head * args.x.size[2];
  const int batch = pk::block_index() / tokens, token = pk::block_index() % tokens;
  const pk::int64 position = args.positions.data ? *args.positions.at(batch, token) : token;
  const bool is_known = position >= 0 && position < args.cos.size[0];

  for (pk::uint32 item = pk::thread_index(); item < per_token; item += pk::block_size()) {
    const pk::uint32 head = item / per_head, pair = item % per_head * WIDTH;
    const auto [rotates, first, second] = Runs<WIDTH>(pair, pairs);
    float values[2 * WIDTH] = {}, cos[WIDTH], sin[WIDTH];
    load_run<WIDTH>(values, args.x.at(batch, token, head, first));
    if (second < size) load_run<WIDTH>(values + WIDTH, args.x.at(batch, token, head, second));

    if (!is_known) {
      PK_UNROLL for (float& value : values) value = pk::not_a_number();
    } else if (rotates) {
      load_run<WIDTH>(cos, args.cos.at(position, pair));
      load_run<WIDTH>(sin, args.sin.at(position, pair));
      PK_UNROLL for (int i = 0; i < WIDTH; ++i) Runs<WIDTH>::rotate(values, i, cos[i], sin[i] * args.direction);
    }
    store_run<WIDTH>(args.y.at(batch, token, head, first), values);
    if (second < size) store_run<WIDTH>(args.y.at(batch, token, head, second), values + WIDTH);
  }
}
