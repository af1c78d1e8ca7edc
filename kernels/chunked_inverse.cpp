// X = (I + A)^-1 for strictly lower triangular chunks, by blocked substitution in fp32.
//
// With D_j the inverse of diagonal block j, X (I + A) = I gives X_ii = D_i and X_ij = -(sum of X_im A_mj, m > j) D_j.
// So a row of blocks needs nothing from the other rows, and one wave keeps it in registers.
//
// Parameters: INPUT, OUTPUT; CHUNK, the power of two from 16 to 128 that chunks are padded to; RESIDENT.
#include <portakern.h>

constexpr int threads = 128, waves = threads / pk::wave_size;  // a thread for each row of the block's chunks
constexpr int chunks = threads / CHUNK, sides = CHUNK / 16;

using Team = pk::Team<1>;
using Block = pk::SharedTile<float, 16, 16>;

struct Args {
  pk::Tensor<const INPUT, 4> a;  // [B, T, H, C]
  pk::Tensor<OUTPUT, 4> x;
};

// Holds -A, and then D in place of the diagonal blocks.
struct Triangle {
  Block blocks[sides * (sides + 1) / 2];
  PK_DEVICE Block& operator()(int i, int j) { return blocks[i * (i + 1) / 2 + j]; }
};

struct Shared {
  Team::Scratch scratch[waves];
  Triangle triangles[chunks];
};

// Chunks are numbered along the heads first, as they lie in memory. One past the last has no rows.
struct Chunk {
  int batch, head, size;
  pk::int64 first_row;

  PK_DEVICE Chunk(const Args& args, int in_block) {
    const pk::uint32 number = pk::uint32(pk::block_index()) * chunks + in_block;
    const pk::uint32 length = args.a.size[1], heads = args.a.size[2], full = args.a.size[3];
    const pk::uint32 per_sequence = pk::ceil_div(length, full);
    head = number % heads;
    batch = number / heads / per_sequence;
    first_row = number / heads % per_sequence * full;
    size = batch < args.a.size[0] ? pk::min(full, length - pk::uint32(first_row)) : 0;
  }
};

// The chunk's CHUNK threads share each block of the triangle.
PK_DEVICE void load_negated(Triangle& to, const Args& args, const Chunk& chunk, int thread) {
  constexpr int per_block = 16 * 4, passes = pk::ceil_div(per_block, CHUNK), at_once = pk::ceil_div(CHUNK, per_block);
  using Part = pk::Vector<INPUT, 4>;
  const INPUT* from = args.a.at(chunk.batch, chunk.first_row, chunk.head);
  const pk::int64 row_stride = args.a.stride[1], col_stride = args.a.stride[3];
  const bool vectorised = col_stride == 1 && pk::is_aligned(from, sizeof(Part)) && (row_stride | args.a.size[3]) % 4 == 0;

  // Calls f(number in this thread's share, row, col) for each group of four columns.
  const auto for_each_part = [&](auto f) {
    int n = 0;
    PK_UNROLL for (int i = 0; i < sides; ++i)
      PK_UNROLL for (int j = 0; j <= i; j += at_once)
        PK_UNROLL for (int pass = 0; pass < passes; ++pass, ++n) {
          const int place = thread + pass * CHUNK, block = j + place / per_block;
          if (at_once == 1 || block <= i) f(n, 16 * i + place % per_block / 4, 16 * block + place % 4 * 4);
        }
  };
  const auto keep = [&](int row, int col, auto element) {
    const auto negated = [&](int e) { return col + e < row && row < chunk.size ? -element(e) : 0.0f; };
    pk::store_vector(to(row / 16, col / 16).at(row % 16, col % 16), pk::Vector<float, 4>::of(negated));
  };

  if (vectorised) {
    Part parts[sides * (sides + 1) / 2 * passes];
    for_each_part([&](int n, int row, int col) {
      parts[n] = Part{};
      if (col < row && row < chunk.size) parts[n] = pk::load_vector<4>(from + row * row_stride + col);
    });
    for_each_part([&](int n, int row, int col) { keep(row, col, [&](int e) { return parts[n].as_float(e); }); });
  } else {
    PK_ROLLED for (int row = 0; row < CHUNK; ++row)
      if (4 * thread < row / 16 * 16 + 16)
        keep(row, 4 * thread, [&](int e) { return float(from[row * row_stride + (4 * thread + e) * col_stride]); });
  }
}

// Forward substitution, by sixteen neighbouring lanes with a column each.
PK_DEVICE void invert_in_place(Block& block, int col) {
  float x[16];
  PK_UNROLL for (int i = 0; i < 16; ++i) {
    x[i] = i == col;
    PK_UNROLL for (int first = 0; first < i; first += 4) {
      const auto part = pk::load_vector<4>(block.at(i, first));
      PK_UNROLL for (int j = first; j < pk::min(first + 4, i); ++j) x[i] = pk::fma(part[j - first], x[j], x[i]);
    }
  }
  pk::sync_wave();
  PK_UNROLL for (int i = 0; i < 16; ++i) *block.at(i, col) = i < col ? 0.0f : x[i];
}

PK_DEVICE void solve_row(Team& team, Triangle& triangle, int i, const pk::View<OUTPUT>& out) {
  Team::Tile<float, 16, 16> row[sides] = {};
  Team::Operand<float, 16, 16> left;
  pk::repeat<sides>([&](auto step) {
    constexpr int j = sides - 1 - decltype(step)::value;
    if (j == i) {
      team.load(row[j], triangle(j, j));
    } else if (j < i) {
      team.to_operand(left, row[j]);
      team.multiply(row[j], left, triangle(j, j));
      team.wait(row[j]);
    }
    team.write(out.from(16 * i, 16 * j), row[j]);
    if (j > 0 && j <= i) {
      team.to_operand(left, row[j]);
      PK_UNROLL for (int m = 0; m < j; ++m) team.mma(row[m], left, triangle(j, m)), team.wait(row[m]);
    }
  });
}

PK_KERNEL(chunked_inverse, Args, Shared, threads, RESIDENT) {
  const int mine = pk::thread_index() / CHUNK, thread = pk::thread_index() % CHUNK;
  load_negated(shared.triangles[mine], args, Chunk(args, mine), thread);
  pk::sync_block();
  invert_in_place(shared.triangles[mine](thread / 16, thread / 16), thread % 16);
  pk::sync_block();

  const int wave = pk::wave_index();
  Team team(shared.scratch[wave]);
  constexpr int rows_per_wave = chunks * sides / waves;
  PK_ROLLED for (int task = wave * rows_per_wave; task < (wave + 1) * rows_per_wave; ++task) {
    const Chunk chunk(args, task / sides);
    const int turn = task % sides, i = turn % 2 ? sides - 1 - turn / 2 : turn / 2;  // a short row, then a long one
    const pk::View<OUTPUT> out{args.x.at(chunk.batch, chunk.first_row, chunk.head), args.x.stride[1], chunk.size,
                               int(args.x.size[3])};
    if (16 * i < chunk.size) solve_row(team, shared.triangles[task / sides], i, out);
  }
}
