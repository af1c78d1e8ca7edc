// The factors that a chunk's tokens get from their decays, their betas and the lengths of their queries and keys.
//
// With G the running sum of g in the chunk, token j reaches token i with the weight exp(G_i - G_j). That is kept as
// 2^(level_i - level_j) times a factor near one for each token. Levels are multiples of 1/256, so their sums and
// differences are exact, however far a chunk has decayed.
//
// Config: Gate and Beta, the types of g and beta; chunk.
#pragma once
#include "delta_rule/sequences.h"

namespace delta_rule {

constexpr float norm_epsilon = 1e-6f;

// What normalises a query or key with that sum of squares. Any factor suits zeros, and a large one could overflow fp16.
PK_DEVICE float norm_factor(float squares) {
  return squares == 0.0f ? 1.0f : pk::reciprocal(pk::sqrt(squares + norm_epsilon));
}

// Rows of PairFactors. A query or key at i meets the key that j wrote with the weight
// (query_i or key_i) 2^(level_i - level_j) written_j beta_j.
namespace pair {
enum Row { level, query, key, written, beta, to_end, whole, rows };  // `to_end` lacks beta; `whole` is exp(G_last)
}

// Rows of StateFactors: for reading the state that a chunk starts from, and for making the one that it ends with.
namespace state {
enum Row { query, key, written, whole, rows };
}

template <int Chunk> using PairFactors = pk::SharedRows<float, pair::rows, Chunk>;
template <int Chunk> using StateFactors = pk::SharedRows<float, state::rows, Chunk>;

template <int Chunk> PK_DEVICE void derive(StateFactors<Chunk>& to, const PairFactors<Chunk>& from, int token) {
  const float since_start = pk::exp2(*from.at(pair::level, token));
  *to.at(state::query, token) = *from.at(pair::query, token) * since_start;
  *to.at(state::key, token) = *from.at(pair::key, token) * since_start;
  *to.at(state::written, token) = *from.at(pair::to_end, token) * *from.at(pair::beta, token);
  *to.at(state::whole, token) = *from.at(pair::whole, token);
}

template <class C> struct GateArgs {
  PK_FIELDS(
    pk::Tensor<const typename C::Gate, 3> g;  // [B, H, T]; none for no decay
    pk::Tensor<const typename C::Beta, 3> beta;
    float scale;
    bool normalizes;
  )
};

// One chunk's g and beta in the registers of one wave, as they were loaded.
template <class C> struct Gates {
  static constexpr int rounds = pk::ceil_div(+C::chunk, pk::wave_size);

  typename C::Gate g[rounds];
  typename C::Beta beta[rounds];

  PK_DEVICE void load(const GateArgs<C>& args, const Span& span, int head, int chunk) {
    const int first = chunk * C::chunk;
    PK_UNROLL for (int n = 0; n < rounds; ++n) {
      const int token = n * pk::wave_size + pk::lane_index(), row = span.first_row + first + token;
      const bool exists = token < C::chunk && first + token < span.tokens();
      g[n] = exists && args.g.data ? *args.g.at(span.batch, head, row) : typename C::Gate(0.0f);
      beta[n] = exists ? *args.beta.at(span.batch, head, row) : typename C::Beta(0.0f);
    }
  }

  // Those of a call that does not normalise.
  PK_DEVICE void store_factors(PairFactors<C::chunk>& to, float scale) const {
    constexpr float lowest = -160.0f;    // 2^lowest is zero
    constexpr float rounder = 49152.0f;  // whose last place is 1/256
    constexpr float log2_e_rest = 1.925963e-8f;
    float level[rounds], rest[rounds], last_level = 0.0f, last_rest = 0.0f;
    PK_UNROLL for (int n = 0; n < rounds; ++n) {
      const float exact = float(g[n]) * pk::log2_e, bounded = exact < lowest ? lowest : exact;
      const float coarse = (bounded + rounder) - rounder;
      // The rounding of `exact` would show in a strong decay, so the rest is worked out anew.
      const float fine = pk::fma(float(g[n]), log2_e_rest, pk::fma(float(g[n]), pk::log2_e, -coarse));
      level[n] = last_level + pk::wave_scan(coarse);
      rest[n] = last_rest + pk::wave_scan(exact < lowest ? 0.0f : fine);
      last_level = pk::shuffle(level[n], pk::wave_size - 1), last_rest = pk::shuffle(rest[n], pk::wave_size - 1);
    }
    const float last = pk::exp2(last_rest);
    PK_UNROLL for (int n = 0; n < rounds; ++n) {
      const int token = n * pk::wave_size + pk::lane_index();
      if (token >= C::chunk) continue;
      const float up = pk::exp2(rest[n]), written = pk::reciprocal(up);
      *to.at(pair::level, token) = level[n];
      *to.at(pair::query, token) = up * scale;
      *to.at(pair::key, token) = up;
      *to.at(pair::written, token) = written;
      *to.at(pair::beta, token) = float(beta[n]);
      *to.at(pair::to_end, token) = written * last * pk::exp2(last_level - level[n]);
      *to.at(pair::whole, token) = last * pk::exp2(last_level);
    }
  }
};

}  // namespace delta_rule
