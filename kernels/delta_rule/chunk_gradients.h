// The gradients of q, k, g and beta for one chunk of one head, once forward.h and backward.h have given its S, E, dS
// and dV. With W the weights of gates.h, N = W o dO E^T and M = -W o dV E^T:
//   dQ = query o dO S^T + N K
//   dK = (-key o dV S^T + M K) + (written o E dS^T + N^T Q + M^T K)
// The two terms of dK are a key's parts as a reader and as a writer. A token's g decays what is written before it and
// read from it on, so dg is a sum of q . dQ and k . dK over the later tokens, with the writers' parts taken away.
//
// That sum cancels only if readers and writers see the same rounded N and M. But dbeta needs them without beta, which
// may be zero. So the writers' have only beta's mantissa in them, and the readers' also its power of two.
// N's diagonal, which never decays, stays out of the sum, where its rounding would swamp the dg of a strong decay.
//
// The work goes a part of D at a time, and within that a part of Dv at a time.
//
// Config: Element, tf32; part; stages; resident; exact, as in scan.h; is_crowded, where N and M take too many
// registers as operands to be kept so; and that of gates.h.
#pragma once
#include "delta_rule/gates.h"
#include "lib/settle.h"

namespace delta_rule {

template <class C> struct ChunkGradients {
  using Element = typename C::Element;
  using Team = pk::Team<C::chunk / 16>;
  using TokenTile = pk::SharedTile<Element, C::chunk, C::part>;
  using StateTile = pk::SharedTile<Element, C::part, C::part>;
  using Factors = PairFactors<C::chunk>;
  template <class Tile> using Follower = pk::Ring<Tile, C::stages, true>;
  using Pipeline = pk::Pipeline<Team, pk::Ring<TokenTile, C::stages>, Follower<TokenTile>, Follower<TokenTile>,
                                Follower<TokenTile>, Follower<TokenTile>, Follower<StateTile>, Follower<StateTile>,
                                Follower<Factors>>;
  using Features = pk::TileOf<Team, float, C::chunk, C::part>;
  using Pairs = pk::TileOf<Team, float, C::chunk, C::chunk>;
  using PairsOperand = pk::OperandOf<Team, Element, C::chunk, C::chunk>;
  using PairsTile = pk::TurnedTile<Element, C::chunk, C::chunk>;
  using PerToken = pk::PerRowOf<Team, C::chunk>;
  static constexpr int threads = Pipeline::threads, resident = C::resident;
  // Where keys are nearly equal, dg is a small sum of many large terms of M. So a 16-bit M goes as two terms.
  static constexpr bool splits_m = sizeof(Element) == 2;
  static constexpr pk::uint32 element_bits = pk::is_same<Element, pk::half> ? 0xffffe000u : 0xffff0000u;

  struct Args {
    PK_FIELDS(
      pk::Source<TokenTile, 4> q, k;                             // [B, Hk, T, D]
      pk::Source<TokenTile, 4> out_gradient, v_gradient, errors;  // [B, H, T, Dv]
      pk::Source<StateTile, 4> states, state_gradients;          // [slots, H, Dv, D]
      pk::Source<Factors, 4> pair_factors;
      pk::Tensor<const float, 4> exact_states, exact_gradients;  // the states and their gradients, unrounded
      pk::Tensor<Element, 4> q_gradient, k_gradient;             // [B, H, T, D]
      pk::Tensor<typename C::Gate, 3> g_gradient;                // [B, H, T]; none if there is no g
      pk::Tensor<typename C::Beta, 3> beta_gradient;
      Sequences<C> sequences;
      pk::Jobs jobs;
    )
  };

  struct Shared {
    Pipeline pipeline;
    PairsTile n, m, m_rest;
    pk::BlockwiseTile<Element, C::chunk, C::chunk> readers_m_rest;
    float balances[C::chunk], passed_on[C::chunk], kept[Team::waves];
  };

  struct Job {
    Span chunk;
    int head, key_head, key_parts, value_parts;

    static PK_DEVICE Job describe(const Args& args, int number) {
      const int heads = args.errors.size(1), head = number % heads;
      return {args.sequences.chunk(number / heads), head, head / (heads / args.k.size(1)),
              pk::ceil_div(args.k.size(3), +C::part), pk::ceil_div(args.errors.size(3), +C::part)};
    }

    PK_DEVICE auto loads(const Args& args) const {
      const Job job = *this;
      const int steps = chunk.tokens() > 0 ? key_parts * value_parts : 0, end = chunk.first_row + chunk.rows;
      const auto key = [job](int n) {
        return pk::corner(job.chunk.batch, job.key_head, job.chunk.first_row, n / job.value_parts * C::part);
      };
      const auto value = [job](int n) {
        return pk::corner(job.chunk.batch, job.head, job.chunk.first_row, n % job.value_parts * C::part);
      };
      const auto state = [job](int n) {
        return pk::corner(job.chunk.first_slot, job.head, n % job.value_parts * C::part, n / job.value_parts * C::part);
      };
      const auto factors = [job](int) { return pk::corner(job.chunk.first_slot, job.head, 0, 0); };
      const auto tokens = [&](const auto& source, auto corner) { return source.tiles(steps, corner).before_row(end); };
      return pk::loads(tokens(args.q, key), tokens(args.k, key), tokens(args.out_gradient, value),
                       tokens(args.v_gradient, value), tokens(args.errors, value), args.states.tiles(steps, state),
                       args.state_gradients.tiles(steps, state), args.pair_factors.tiles(steps, factors));
    }
  };

  // beta = mantissa x power, where the mantissa is from 1 to 2.
  static PK_DEVICE float mantissa(float beta) {
    return pk::bit_cast<float>((pk::bit_cast<pk::uint32>(beta) & 0x007fffffu) | 0x3f800000u);
  }
  static PK_DEVICE float power(float beta) { return pk::bit_cast<float>(pk::bit_cast<pk::uint32>(beta) & 0xff800000u); }

  // Turns dO E^T and dV E^T into the writers' N and M, in shared memory, and the readers', in registers.
  static PK_DEVICE void weigh(Team& team, Shared& shared, const Factors& factors, Pairs& n, Pairs& m,
                              PairsOperand& n_operand, PairsOperand& m_operand, PerToken& diagonal) {
    const auto factor = [&](int row, int token) { return *factors.at(row, token); };
    team.for_each(n, m, [&](float& x, float& y, pk::Position at) {
      const float writer = factor(pair::written, at.col) * mantissa(factor(pair::beta, at.col));
      const float weight = writer * pk::exp2(factor(pair::level, at.row) - factor(pair::level, at.col));
      x *= weight * factor(pair::query, at.row);
      if (at.col == at.row) diagonal[at] = x;
      x = at.col < at.row ? x : 0.0f;
      y = at.col < at.row ? y * weight * -factor(pair::key, at.row) : 0.0f;
    });
    team.reduce_rows(diagonal, pk::Add{});
    if constexpr (splits_m) {
      Pairs rest;
      team.for_each(m, rest, [](float& x, float& y, pk::Position) {
        const float kept = pk::bit_cast<float>(pk::bit_cast<pk::uint32>(x) & element_bits);
        y = x - kept, x = kept;
      });
      team.store(shared.m_rest, rest);
      team.for_each(rest, [&](float& x, pk::Position at) { x *= power(factor(pair::beta, at.col)); });
      team.store(shared.readers_m_rest, rest);
    }
    team.store(shared.n, n), team.store(shared.m, m);
    team.for_each(n, m, [&](float& x, float& y, pk::Position at) {
      x *= power(factor(pair::beta, at.col)), y *= power(factor(pair::beta, at.col));
    });
    if constexpr (!C::is_crowded) team.to_operand(n_operand, n), team.to_operand(m_operand, m);
    team.sync();
  }

  static PK_DEVICE void add_dots(Team& team, PerToken& sums, const Features& a, const Features& b) {
    team.for_each(a, b, [&](float x, float y, pk::Position at) { sums[at] = pk::fma(x, y, sums[at]); });
  }

  // This thread's share of the sum of a o b.
  static PK_DEVICE float overlap(const StateTile& a, const StateTile& b) {
    constexpr int width = pk::vector_size<Element>;
    float sums[2] = {};
    PK_UNROLL for (int first = 0; first < C::part * C::part; first += Team::threads * width) {
      const int n = first + pk::thread_index() * width;
      if (C::part * C::part < Team::threads * width && n >= C::part * C::part) break;
      const auto x = pk::load_vector<width>(a.data + n), y = pk::load_vector<width>(b.data + n);
      PK_UNROLL for (int e = 0; e < width; ++e) sums[e % 2] = pk::fma(x.as_float(e), y.as_float(e), sums[e % 2]);
    }
    return sums[0] + sums[1];
  }

  // The same for the whole of the unrounded states.
  static PK_DEVICE float exact_overlap(const Args& args, const Job& job) {
    constexpr int width = pk::vector_size<float>, at_once = 4, step = Team::threads * width;
    const float* s = args.exact_states.at(job.chunk.first_slot, job.head);
    const float* ds = args.exact_gradients.at(job.chunk.first_slot, job.head);
    const int size = args.exact_states.size[2] * args.exact_states.size[3];
    float sum = 0.0f;
    PK_ROLLED for (int first = pk::thread_index() * width; first < size; first += at_once * step)
      PK_UNROLL for (int i = 0; i < at_once; ++i) {
        const int n = pk::min(first + i * step, size - width);
        const auto x = pk::load_vector<width>(s + n), y = pk::load_vector<width>(ds + n);
        PK_UNROLL for (int e = 0; e < width; ++e) sum += first + i * step < size ? x[e] * y[e] : 0.0f;
      }
    return sum;
  }

  // For one wave. A token's dg is the balances from it on, and what the chunk passes on of what came before it.
  static PK_DEVICE void write_g_gradient(const Args& args, const Job& job, Shared& shared) {
    float earlier = 0.0f, later = 0.0f;
    PK_UNROLL for (int wave = 0; wave < Team::waves; ++wave) earlier += shared.kept[wave];
    PK_UNROLL for (int end = C::chunk; end > 0; end -= pk::wave_size) {
      const int token = end - 1 - pk::lane_index();
      const float sum = later + pk::wave_scan(token >= 0 ? shared.balances[token] : 0.0f);
      if (token >= 0) shared.balances[token] = sum;
      later = pk::shuffle(sum, pk::wave_size - 1);
    }
    pk::sync_wave();
    PK_UNROLL for (int first = 0; first < C::chunk; first += pk::wave_size) {
      const int token = first + pk::lane_index();
      const float sum = earlier + pk::wave_scan(0 < token && token < C::chunk ? shared.passed_on[token - 1] : 0.0f);
      earlier = pk::shuffle(sum, pk::wave_size - 1);
      if (token < job.chunk.rows)
        *args.g_gradient.at(job.chunk.batch, job.head, job.chunk.first_row + token) =
            pk::convert<typename C::Gate>(sum + shared.balances[token]);
    }
  }

  static PK_DEVICE void write_zeros(const Args& args, const Job& job) {
    const auto gates = [&](const auto& tensor) {
      using View = pk::View<pk::Plain<decltype(*tensor.data)>>;
      return View{tensor.at(job.chunk.batch, job.head, job.chunk.first_row), tensor.stride[2], job.chunk.rows, 1};
    };
    delta_rule::write_zeros(job.chunk.rows_of(args.q_gradient, job.head), args.k.size(3), Team::threads);
    delta_rule::write_zeros(job.chunk.rows_of(args.k_gradient, job.head), args.k.size(3), Team::threads);
    delta_rule::write_zeros(gates(args.beta_gradient), 1, Team::threads);
    if (args.g_gradient.data) delta_rule::write_zeros(gates(args.g_gradient), 1, Team::threads);
  }

  static PK_DEVICE void run(const Args& args, Shared& shared) {
    const auto describe = [&](int number) { return Job::describe(args, number); };
    const auto loads = [&](const Job& job) { return job.loads(args); };

    const auto work = [&](const Job& job, Team& team, auto q, auto k, auto dout, auto dv, auto e, auto s, auto ds,
                          auto factors) {
      if (job.chunk.tokens() == 0) return write_zeros(args, job);
      team.allow_tf32(C::tf32);
      const auto rings = pk::together(q, k, dout, dv, e, s, ds, factors);
      const auto factor = [&](int row, pk::Position at) { return *factors.tile().at(row, at.row); };
      Features dq, as_reader, as_writer;
      PerToken read, written, written_to_end;  // q . dQ and k . dK, by role
      PerToken beta, diagonal, query_by_key;
      float kept = 0.0f;  // the sum of S o dS

      // Sums over the values, for one part of D. It keeps the last tiles.
      const auto sum_values = [&](auto more_products) {
        dq = as_reader = as_writer = {};
        PK_ROLLED for (int part = 0;;) {
          team.forget_addresses();
          rings.acquire();
          if constexpr (!C::exact) kept += overlap(s.tile(), ds.tile());
          more_products();
          team.mma(dq, dout.tile(), s.tile()), team.mma(as_reader, dv.tile(), s.tile());
          team.mma(as_writer, e.tile(), ds.tile());
          team.wait(dq, as_reader, as_writer);
          if (++part == job.value_parts) break;
          rings.release();
        }
      };

      PairsOperand n_operand, m_operand;
      Pairs n = {}, m = {};
      sum_values([&] {
        team.mma(n, dout.tile(), pk::transposed(e.tile())), team.mma(m, dv.tile(), pk::transposed(e.tile()));
      });
      team.wait(n, m);
      weigh(team, shared, factors.tile(), n, m, n_operand, m_operand, diagonal);
      const float whole = *factors.tile().at(pair::whole, 0);
      team.for_each_row(beta, [&](pk::Position at) { beta[at] = factor(pair::beta, at); });

      PK_ROLLED for (int part = 0;;) {
        team.forget_addresses();
        team.for_each(dq, as_reader, [&](float& x, float& y, pk::Position at) {
          const float since_start = pk::exp2(factor(pair::level, at));
          x *= factor(pair::query, at) * since_start, y *= -factor(pair::key, at) * since_start;
        });
        if constexpr (C::is_crowded) {
          pk::settle(team, n, m);
          team.to_operand(n_operand, n), team.to_operand(m_operand, m);
        }
        team.mma(dq, n_operand, k.tile()), team.mma(as_reader, m_operand, k.tile());
        if constexpr (splits_m) team.mma(as_reader, shared.readers_m_rest, k.tile());

        Features keys, queries;
        team.load(keys, k.tile());
        team.for_each(as_writer, keys, [&](float& x, float key, pk::Position at) {
          x *= factor(pair::to_end, at) * mantissa(beta[at]);
          written_to_end[at] += x * key;
        });
        team.mma(as_writer, pk::transposed(shared.n), q.tile());
        team.mma(as_writer, pk::transposed(shared.m), k.tile());
        if constexpr (splits_m) team.mma(as_writer, pk::transposed(shared.m_rest), k.tile());

        team.load(queries, q.tile());
        team.template wait<2 + splits_m>(dq, as_reader);
        add_dots(team, read, dq, queries), add_dots(team, read, as_reader, keys);
        add_dots(team, query_by_key, queries, keys);
        team.for_each(dq, keys, [&](float& x, float y, pk::Position at) { x += diagonal[at] * power(beta[at]) * y; });
        team.wait(as_writer);
        rings.release();
        const auto part_of = [&](const auto& gradient) {
          return pk::in_whole_vectors(job.chunk.rows_of(gradient, job.head).from(0, part * C::part));
        };
        team.write(part_of(args.q_gradient), dq);
        add_dots(team, written, as_writer, keys);
        team.for_each(as_writer, queries, [&](float& x, float y, pk::Position at) { x += diagonal[at] * y; });
        team.for_each(as_reader, as_writer, [&](float& x, float y, pk::Position at) { x += power(beta[at]) * y; });
        team.write(part_of(args.k_gradient), as_reader);
        if (++part == job.key_parts) break;
        sum_values([] {});
      }

      team.reduce_rows(read, pk::Add{}), team.reduce_rows(written, pk::Add{});
      team.reduce_rows(written_to_end, pk::Add{}), team.reduce_rows(query_by_key, pk::Add{});
      team.for_each_row(beta, [&](pk::Position at) {
        if (at.col != 0) return;
        const float to_later_tokens = at.row + 1 < job.chunk.rows ? written[at] - written_to_end[at] : 0.0f;
        shared.balances[at.row] = read[at] - to_later_tokens * power(beta[at]);
        shared.passed_on[at.row] = written_to_end[at] * power(beta[at]);
        const float dbeta = (written[at] + diagonal[at] * query_by_key[at]) * pk::reciprocal(mantissa(beta[at]));
        if (at.row < job.chunk.rows)
          *args.beta_gradient.at(job.chunk.batch, job.head, job.chunk.first_row + at.row) =
              pk::convert<typename C::Beta>(dbeta);
      });
      if constexpr (C::exact) kept = exact_overlap(args, job);
      kept = pk::wave_reduce(kept, pk::Add{});
      if (pk::lane_index() == 0) shared.kept[team.wave()] = kept * whole;
      team.sync();
      if (team.wave() == 0 && args.g_gradient.data) write_g_gradient(args, job, shared);
    };
    shared.pipeline.run(args.jobs, describe, loads, work);
  }
};

}  // namespace delta_rule
