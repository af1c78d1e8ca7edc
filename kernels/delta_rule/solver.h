// All that a chunk needs and that does not depend on the state. With W the weights of gates.h, beta included:
//   scores = the lower triangle of W o Q K^T,   inverse = (I + the strictly lower triangle of W o K K^T)^-1.
//
// Config: Element, tf32; key_size, which D is padded to; coarse, as TeamTriangle has it; is_crowded, to save
// registers at some cost in instructions; and that of gates.h.
#pragma once
#include "delta_rule/gates.h"
#include "lib/settle.h"
#include "lib/team_triangle.h"

namespace delta_rule {

template <class C> using KeyTile = pk::SharedTile<typename C::Element, C::chunk, C::key_size>;
template <class C> using SquareTile = pk::SharedTile<typename C::Element, C::chunk, C::chunk>;

// Where solved chunks are kept for later kernels. Each is [slots, H, rows, chunk].
template <class C> struct SolvedArgs {
  PK_FIELDS(
    pk::Tensor<typename C::Element, 4> new_inverses, new_scores;
    pk::Tensor<float, 4> new_state_factors, new_pair_factors;
  )
};

// It lies in shared memory, and a subteam works on it. A team may have several such, but all its waves must call, as
// they share their barrier.
template <class C> struct Solver {
  using Element = typename C::Element;
  using Rows = pk::Team<C::chunk / 16>;  // a wave for each 16 tokens
  using Pairs = pk::TileOf<Rows, float, C::chunk, C::chunk>;

  SquareTile<C> inverse, scores;
  pk::TeamTriangle<C::chunk, C::coarse> triangle;
  StateFactors<C::chunk> state_factors;
  PairFactors<C::chunk> pair_factors;

  // Whether this is the subteam's wave that looks after the factors. It is the one with the least to solve.
  template <class Team> static PK_DEVICE bool keeps_gates(const Team& team) { return team.wave() % Rows::waves == 0; }

  // For that wave, as soon as it is back from the last solve. A barrier must follow.
  PK_DEVICE void take(const Gates<C>& gates, const GateArgs<C>& args) {
    pk::sync_wave();
    gates.store_factors(pair_factors, args.scale);
  }

  // Until its first barrier it leaves the last chunk's results alone. Another must follow before the new ones are read.
  // It calls done() once it has read q and k.
  template <class Team, class F>
  PK_DEVICE void solve(Team& team, bool takes_part, const KeyTile<C>& q, const KeyTile<C>& k, bool normalizes, F done) {
    Rows rows = team.template subteam<Rows>();
    pk::Team<1> wave = team.template subteam<pk::Team<1>>();
    Pairs of_keys, of_queries;
    if constexpr (C::is_crowded) rows.forget_addresses(), wave.forget_addresses();
    if (takes_part) multiply(rows, of_keys, of_queries, q, k);
    if (takes_part && normalizes) normalize(q, k);
    team.sync();

    if (takes_part) rows.wait(of_keys, of_queries);
    done();
    if (takes_part) {
      weigh(rows, of_keys, of_queries);
      rows.store(scores, of_queries);
      triangle.store_row(wave, rows.wave(), of_keys);
    }
    team.sync();

    if (!takes_part) return;
    rows.store(inverse, triangle.inverse_row(wave, rows.wave()));
    if (!keeps_gates(team)) return;
    PK_UNROLL for (int first = 0; first < C::chunk; first += pk::wave_size)
      if (const int token = first + pk::lane_index(); token < C::chunk) derive(state_factors, pair_factors, token);
  }

  // For the wave that keeps the gates, before it takes the next.
  PK_DEVICE void save_factors(const SolvedArgs<C>& to, int slot, int head) const {
    pk::sync_wave();
    save<pk::wave_size>(to.new_state_factors.at(slot, head), state_factors);
    if (to.new_pair_factors.data) save<pk::wave_size>(to.new_pair_factors.at(slot, head), pair_factors);
  }

  // For the subteam, after the barrier.
  PK_DEVICE void save_squares(const SolvedArgs<C>& to, int slot, int head) const {
    save<Rows::threads>(to.new_inverses.at(slot, head), inverse);
    save<Rows::threads>(to.new_scores.at(slot, head), scores);
  }

 private:
  static PK_DEVICE pk::uint32 thread() { return pk::opaque(pk::thread_index()) % Rows::threads; }

  // Compilers keep k's operands from one product for the other. Where that is too many, the two go in step.
  static PK_DEVICE void multiply(Rows& rows, Pairs& of_keys, Pairs& of_queries, const KeyTile<C>& q,
                                 const KeyTile<C>& k) {
    if constexpr (C::is_crowded) {
      of_keys = of_queries = {};
      pk::repeat<C::key_size / 16>([&](auto block) {
        constexpr int first = 16 * decltype(block)::value;
        rows.template mma_part<first, 16>(of_keys, k, pk::transposed(k));
        rows.template mma_part<first, 16>(of_queries, q, pk::transposed(k));
        pk::settle(rows, of_keys, of_queries);
      });
    } else {
      rows.multiply(of_keys, k, pk::transposed(k)), rows.multiply(of_queries, q, pk::transposed(k));
    }
  }

  PK_DEVICE void normalize(const KeyTile<C>& q, const KeyTile<C>& k) {
    constexpr int width = pk::vector_size<Element>, at_once = 4;
    PK_ROLLED for (pk::uint32 n = thread(); n < 2 * C::chunk; n += Rows::threads) {
      const pk::uint32 token = n % C::chunk, is_key = n / C::chunk;
      float squares[at_once] = {};
      PK_ROLLED for (int first = 0; first < C::key_size; first += at_once * width)
        PK_UNROLL for (int i = 0; i < at_once; ++i) {
          const auto run = pk::load_vector<width>((is_key ? k : q).at(token, first + i * width));
          PK_UNROLL for (int e = 0; e < width; ++e) squares[i] = pk::fma(run.as_float(e), run.as_float(e), squares[i]);
        }
      const float factor = norm_factor((squares[0] + squares[1]) + (squares[2] + squares[3]));
      *pair_factors.at(is_key ? pair::key : pair::query, token) *= factor;
      if (is_key) *pair_factors.at(pair::written, token) *= factor, *pair_factors.at(pair::to_end, token) *= factor;
    }
  }

  // The solve ignores what is not strictly lower.
  PK_DEVICE void weigh(Rows& rows, Pairs& of_keys, Pairs& of_queries) const {
    const auto factor = [&](int row, int token) { return *pair_factors.at(row, token); };
    rows.for_each(of_keys, of_queries, [&](float& x, float& y, pk::Position at) {
      const float writer = factor(pair::written, at.col) * factor(pair::beta, at.col);
      const float weight = writer * pk::exp2(factor(pair::level, at.row) - factor(pair::level, at.col));
      x *= weight * factor(pair::key, at.row);
      y = at.col <= at.row ? y * weight * factor(pair::query, at.row) : 0.0f;
    });
  }

  template <int Threads, class T, class Tile> static PK_DEVICE void save(T* to, const Tile& tile) {
    constexpr int width = pk::vector_size<T>, size = Tile::rows * Tile::cols;
    const pk::uint32 mine = thread() % Threads * width;
    PK_UNROLL for (int first = 0; first < size; first += Threads * width) {
      const pk::uint32 n = first + mine;
      if (size % (Threads * width) == 0 || n < size)
        pk::store_vector(to + n, pk::load_vector<width>(tile.at(n / Tile::cols, n % Tile::cols)));
    }
  }
};

}  // namespace delta_rule
