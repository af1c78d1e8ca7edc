// Sums the partial results of jobs that shared one. A thread takes one element.
//
// Parameters: INPUT, OUTPUT.
#include <portakern.h>

struct Args {
  pk::Tensor<const INPUT, 3> parts;  // [rows, parts, cols]
  pk::Tensor<OUTPUT, 2> sum;
};

PK_KERNEL(sum_parts, Args, pk::NoShared, 256, 1) {
  const pk::uint64 thread = pk::uint64(pk::block_index()) * pk::block_size() + pk::thread_index();
  const pk::int64 row = thread / args.sum.size[1], col = thread % args.sum.size[1];
  if (row >= args.sum.size[0]) return;
  pk::Select<pk::is_same<INPUT, pk::int32>, pk::int32, float> sum = 0;
  for (int part = 0; part < args.parts.size[1]; ++part)
    sum += pk::convert<decltype(sum)>(*args.parts.at(row, part, col));
  *args.sum.at(row, col) = pk::convert<OUTPUT>(sum);
}
