// The gradient of a float mask that broadcasts: y (dy - the row's sum of y dy), summed over all that share an entry.
// A thread takes one part of one entry's terms, in a fixed order.
//
// Config: Element, Upstream and Output, the types of y, dy and the parts; rank.
#pragma once

namespace softmax {

template <class C> struct MaskGradient {
  using Element = typename C::Element;
  using Upstream = typename C::Upstream;
  using Output = typename C::Output;
  using Shared = pk::NoShared;
  static constexpr int threads = 256, resident = 4;

  // The inputs' dimensions, in order: those that the mask repeats, the mask's own, and the longest repeated one.
  struct Args {
    PK_FIELDS(
      pk::Tensor<const Element, C::rank> y;
      pk::Tensor<const Upstream, C::rank> dy;
      pk::Tensor<const float, C::rank> row_sums;
      pk::Tensor<Output, 2> parts;  // [parts, entries]
      pk::int64 terms, terms_in_part;
    )
    static constexpr bool pk_starts_early = true;
  };

  // Terms are summed a batch at a time, so that rounding errors grow slowly.
  static constexpr int last = C::rank - 1, batch = 16;

  static PK_DEVICE void run(const Args& args, Shared&) {
    pk::await_earlier_kernels();
    const pk::int64 thread = pk::int64(pk::block_index()) * pk::block_size() + pk::thread_index();
    const pk::int64 entries = args.parts.size[1], entry = thread % entries, part = thread / entries;
    if (part >= args.parts.size[0]) return;

    const pk::int64 length = args.y.size[last], end = pk::min((part + 1) * args.terms_in_part, args.terms);
    float total = 0.0f;
    for (pk::int64 term = part * args.terms_in_part; term < end;) {
      const pk::int64 line = term / length * entries + entry, first = term % length;
      const Element* y = args.y.template at_flat<last>(line) + first * args.y.stride[last];
      const Upstream* dy = args.dy.template at_flat<last>(line) + first * args.dy.stride[last];
      const float* row_sum = args.row_sums.template at_flat<last>(line) + first * args.row_sums.stride[last];
      const pk::int64 stop = pk::min(end, term + length - first);
      while (term < stop) {
        const int count = pk::min<pk::int64>(batch, stop - term);
        float sum = 0.0f;
        for (int i = 0; i < count; ++i) {
          const float weight = float(*y), gap = float(*dy) - *row_sum;
          sum = weight == 0.0f ? sum : pk::fma(weight, gap, sum);  // a hidden entry takes no part
          y += args.y.stride[last], dy += args.dy.stride[last], row_sum += args.row_sums.stride[last];
        }
        total += sum, term += count;
      }
    }
    *args.parts.at(part, entry) = pk::convert<Output>(total);
  }
};

}  // namespace softmax
