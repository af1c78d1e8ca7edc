// The gradient of a float mask that broadcasts: y (dy - the row's sum of y dy), summed over all that share an entry.
// A thread takes one part of one entry's terms, in a fixed order.
//
// Parameters: ELEMENT, UPSTREAM and OUTPUT, the types of y, dy and the parts; RANK.
#include <portakern.h>

// The inputs' dimensions are in this order: those that the mask repeats, the mask's own, and the longest repeated one.
struct Args {
  pk::Tensor<const ELEMENT, RANK> y;
  pk::Tensor<const UPSTREAM, RANK> dy;
  pk::Tensor<const float, RANK> row_sums;
  pk::Tensor<OUTPUT, 2> parts;  // [parts, entries]
  pk::int64 terms, terms_in_part;
};

constexpr int last = RANK - 1, run = 16;  // terms are summed a run at a time, so that rounding errors grow slowly

PK_KERNEL(softmax_mask_gradient, Args, pk::NoShared, 256, 4) {
  const pk::int64 thread = pk::int64(pk::block_index()) * pk::block_size() + pk::thread_index();
  const pk::int64 entries = args.parts.size[1], entry = thread % entries, part = thread / entries;
  if (part >= args.parts.size[0]) return;

  const pk::int64 length = args.y.size[last], end = pk::min((part + 1) * args.terms_in_part, args.terms);
  float total = 0.0f;
  for (pk::int64 term = part * args.terms_in_part; term < end;) {
    const pk::int64 line = term / length * entries + entry, first = term % length;
    const ELEMENT* y = args.y.at_flat<last>(line) + first * args.y.stride[last];
    const UPSTREAM* dy = args.dy.at_flat<last>(line) + first * args.dy.stride[last];
    const float* row_sum = args.row_sums.at_flat<last>(line) + first * args.row_sums.stride[last];
    const pk::int64 stop = pk::min(end, term + length - first);
    while (term < stop) {
      const int count = pk::min<pk::int64>(run, stop - term);
      float sum = 0.0f;
      for (int i = 0; i < count; ++i) {
        const float weight = float(*y), gap = float(*dy) - *row_sum;
        sum = weight == 0.0f ? sum : pk::fma(weight, gap, sum);  // a hidden entry takes no part
        y += args.y.stride[last], dy += args.dy.stride[last], row_sum += args.row_sums.stride[last];
      }
      total += sum, term += count;
    }
  }
  *args.parts.at(part, entry) = pk::convert<OUTPUT>(total);
}
