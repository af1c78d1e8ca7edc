// X = (I + A)^-1 for strictly triangular chunks, by blocked substitution in fp32.
//
// With D_j the inverse of diagonal block j, X (I + A) = I gives X_ii = D_i and X_ij = -(sum of X_im A_mj, m > j) D_j.
// So a row of blocks needs nothing from the other rows, and one wave keeps it in registers.
//
// Parameters: those of chunked_inverse.h; INPUT, OUTPUT; RESIDENT.
#include <portakern.h>

#include "chunked_inverse.h"

struct Args {
  pk::Tensor<const INPUT, 4> a;  // [B, T, H, C]
  Offsets offsets;
  pk::Tensor<OUTPUT, 4> x;
};

struct Shared {
  Team::Scratch scratch[sides > 1 ? waves : 1];
  Triangle triangles[chunks];  // A, and then -D in place of the diagonal blocks
  Chunk places[chunks];
};

PK_DEVICE void sync_chunk() { CHUNK <= pk::wave_size ? pk::sync_wave() : pk::sync_block(); }

// One column of the block's inverse, times `factor`, by substitution.
PK_DEVICE void solve_column(float (&x)[16], const Block& block, int col, float factor) {
  PK_UNROLL for (int step = 0; step < 16; ++step) {
    const int i = UPPER ? 15 - step : step;
    x[i] = i == col ? factor : 0.0f;
    PK_UNROLL for (int first = 0; first < step; first += 4) {
      const auto part = pk::load_vector<4>(block.at(i, UPPER ? 12 - first : first));
      PK_UNROLL for (int earlier = first; earlier < pk::min(first + 4, step); ++earlier) {
        const int j = UPPER ? 15 - earlier : earlier;
        x[i] = pk::fma(-part[j % 4], x[j], x[i]);
      }
    }
  }
  PK_UNROLL for (int i = 0; i < 16; ++i) x[i] = (UPPER ? i > col : i < col) ? 0.0f : x[i];  // even if A has a NaN
}

// Unrolled, these loops would outgrow the instruction cache. So the sums move down to meet them: row[n] is block j - n.
PK_DEVICE void solve_row(Team& team, Triangle& triangle, int i, const pk::View<OUTPUT>& out) {
  Team::Tile<float, 16, 32> pair = {};  // an even block and the next go out together, to fill cache lines
  const auto write_pair = [&](int j) { team.write(out.from(0, start_of(j + UPPER)), pair); };
  PK_ROLLED for (int j = i / 2 * 2 + 2; j < sides; j += 2) write_pair(j);

  Tile row[sides] = {};
  Team::Operand<float, 16, 16> left;
  team.load(row[0], triangle(i, i));
  team.for_each(row[0], [](float& x, pk::Position) { x = 0.0f - x; });  // -x would give negative zeros
  PK_ROLLED for (int j = i;; --j) {
    PK_UNROLL for (int e = 0; e < pk::Atom::elements; ++e)
      pair.x[0][!UPPER][e] = pair.x[0][UPPER][e], pair.x[0][UPPER][e] = row[0].x[0][0][e];
    if (j % 2 == 0) write_pair(j);
    if (j == 0) break;
    team.to_operand(left, row[0]);
    PK_UNROLL for (int n = 1; n < sides; ++n) {
      if (n > j) break;
      row[n - 1] = row[n];
      team.mma(row[n - 1], left, triangle(j, j - n)), team.wait(row[n - 1]);
    }
    team.to_operand(left, row[0]);
    team.multiply(row[0], left, triangle(j - 1, j - 1)), team.wait(row[0]);
  }
}

PK_KERNEL(chunked_inverse, Args, Shared, threads, RESIDENT) {
  const pk::uint32 mine = pk::uint32(pk::thread_index()) / CHUNK, thread = pk::uint32(pk::thread_index()) % CHUNK;
  const Chunk place = find_chunk(args.a.size, args.offsets, mine);
  load_triangle<false>(shared.triangles[mine], args.a, place, thread);
  sync_chunk();

  Block& diagonal = shared.triangles[mine](thread / 16, thread / 16);
  const int col = thread % 16;
  const float one = PACKED && !place.size ? 0.0f : 1.0f;  // rows of no sequence are zero
  float x[16];
  solve_column(x, diagonal, col, sides == 1 ? one : -one);
  if constexpr (sides == 1) {
    pk::View<OUTPUT> out = place.view_of(args.x).from(0, col);
    if (out.cols <= 0) return;
    PK_UNROLL for (int i = 0; i < 16; ++i, out.skip_rows(1))
      if (i < place.rows) *out.data = pk::convert<OUTPUT>(x[i]);
  } else {
    pk::sync_wave();
    PK_UNROLL for (int i = 0; i < 16; ++i) *diagonal.at(i, col) = x[i];
    if (thread == 0) shared.places[mine] = place;
    sync_chunk();

    const int wave = pk::detail::uniform_wave_index();
    Team team(shared.scratch[wave]);
    for_each_row_of_blocks(wave, [&](int n, int i) {
      const Chunk& chunk = shared.places[n];
      if (start_of(i) < chunk.rows) solve_row(team, shared.triangles[n], i, chunk.view_of(args.x).from(start_of(i), 0));
    });
  }
}
