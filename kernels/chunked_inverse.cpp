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
  Team::Scratch scratch[waves];
  Triangle triangles[chunks];  // -A, and then D in place of the diagonal blocks
  Chunk places[chunks];
};

// Substitution, by sixteen neighbouring lanes with a column each.
PK_DEVICE void invert_in_place(Block& block, int col) {
  float x[16];
  PK_UNROLL for (int step = 0; step < 16; ++step) {
    const int i = UPPER ? 15 - step : step;
    x[i] = i == col;
    PK_UNROLL for (int first = 0; first < step; first += 4) {
      const auto part = pk::load_vector<4>(block.at(i, UPPER ? 12 - first : first));
      PK_UNROLL for (int earlier = first; earlier < pk::min(first + 4, step); ++earlier) {
        const int j = UPPER ? 15 - earlier : earlier;
        x[i] = pk::fma(part[j % 4], x[j], x[i]);
      }
    }
  }
  pk::sync_wave();
  PK_UNROLL for (int i = 0; i < 16; ++i) *block.at(i, col) = (UPPER ? i > col : i < col) ? 0.0f : x[i];
}

// Row -1 is all zeros.
PK_DEVICE void solve_row(Team& team, Triangle& triangle, int i, const pk::View<OUTPUT>& out) {
  Tile row[sides] = {};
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
    team.write(out.from(0, start_of(j)), row[j]);
    if (j > 0 && j <= i) {
      team.to_operand(left, row[j]);
      PK_UNROLL for (int m = 0; m < j; ++m) team.mma(row[m], left, triangle(j, m)), team.wait(row[m]);
    }
  });
}

PK_KERNEL(chunked_inverse, Args, Shared, threads, RESIDENT) {
  const int mine = pk::thread_index() / CHUNK, thread = pk::thread_index() % CHUNK;
  const Chunk place = find_chunk(args.a.size, args.offsets, mine);
  if (thread == 0) shared.places[mine] = place;
  load_triangle(shared.triangles[mine], args.a, place, thread, -1.0f, 0.0f);
  pk::sync_block();
  invert_in_place(shared.triangles[mine](thread / 16, thread / 16), thread % 16);
  pk::sync_block();

  const int wave = pk::wave_index();
  Team team(shared.scratch[wave]);
  for_each_row_of_blocks(wave, [&](int n, int i) {
    const Chunk& chunk = shared.places[n];
    if (start_of(i) < chunk.rows)
      solve_row(team, shared.triangles[n], PACKED && !chunk.size ? -1 : i, chunk.view_of(args.x).from(start_of(i), 0));
  });
}
