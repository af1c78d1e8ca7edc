// Undoes quantising: applies the scales, if there are any, and rotates back. A block takes a row.
//
// Parameters: INPUT, OUTPUT; ROTATE.
#include <portakern.h>

#include "int8/run.h"

struct Args {
  pk::Tensor<const INPUT, 2> values;
  pk::Tensor<const float, 2> scales;  // [rows, blocks]
  pk::Tensor<OUTPUT, 2> out;          // no wider than the values
  int block;
};

PK_KERNEL(int8_restore, Args, pk::NoShared, 128, 1) {
  const int row = pk::block_index(), end = args.values.size[1];
  for (int first = 0; first < end; first += pk::block_size() * Run::size) {
    const int col = first + pk::thread_index() * Run::size;
    Run run = Run::load(args.values, row, col);
    const float scale = args.scales.data && col < end ? *args.scales.at(row, col / args.block) : 1.0f;
    PK_UNROLL for (float& value : run.x) value *= scale;
    if (ROTATE) run.rotate();
    PK_UNROLL for (int i = 0; i < Run::size; ++i)
      if (col + i < args.out.size[1]) *args.out.at(row, col + i) = OUTPUT(run.x[i]);
  }
}
