// Sums the keys' or the values' gradient over the parts of a group that had jobs of their own. A block takes a token.
//
// Parameters: ELEMENT.
#include <portakern.h>

struct Args {
  pk::Tensor<const ELEMENT, 4> parts;  // [tokens, Hkv, parts, D], contiguous
  pk::Tensor<ELEMENT, 3> sum;
};

PK_KERNEL(attention_sum_parts, Args, pk::NoShared, 256, 1) {
  const pk::uint32 size = args.sum.size[2], count = args.sum.size[1] * size, parts = args.parts.size[2];
  const ELEMENT* from = args.parts.at(pk::block_index());
  for (pk::uint32 i = pk::thread_index(); i < count; i += pk::block_size()) {
    float sum = 0.0f;
    for (pk::uint32 part = 0; part < parts; ++part) sum += float(from[(i / size * parts + part) * size + i % size]);
    args.sum.at(pk::block_index())[i] = ELEMENT(sum);
  }
}
