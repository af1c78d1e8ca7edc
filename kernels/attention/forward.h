// Attention's forward pass, as in FlashAttention. A job keeps one tile of queries, and for each tile of keys:
//   S = Q K^T,   P = exp(S - row_max),   O = scores_scale O + P V,
// where scores_scale makes up for the rise of row_max. Then O is divided by P's row sums.
//
// Config: Element, tf32; QueryRing, KeyRing, ValueRing, MaskRing; KeyBuffer and ValueBuffer, for an 8-bit cache or as
// pk::SplitTiles, and shares_buffer, if no product of one runs on while the other is filled;
// depth, the columns of Q and K that hold anything; whole_vectors, if O's rows are made of those;
// resident; and that of the headers beside this file.
#pragma once
#include "attention/forward_elements.h"
#include "attention/key_readers.h"
#include "attention/sides.h"

namespace attention {

template <class C> struct Forward {
  using Element = typename C::Element;
  using Team = pk::Team<C::waves>;
  using Block = pk::Select<C::latent, SideBySide<C>, Team>;
  using Args = ForwardArgs<C>;
  using Job = ForwardJob<C>;
  using KeyBuffer = typename C::KeyBuffer;
  using ValueBuffer = typename C::ValueBuffer;
  template <class... Rings> using KeysAnd = pk::Pipeline<Block, typename C::KeyRing, Rings...>;
  template <class... Rings> using AllAnd = KeysAnd<typename C::ValueRing, typename C::QueryRing, Rings...>;
  using Pipeline = pk::Select<C::latent, KeysAnd<typename C::QueryRing>,
                              pk::Select<C::stages_mask, AllAnd<typename C::MaskRing>, AllAnd<>>>;
  static constexpr int threads = Pipeline::threads, resident = C::resident;
  static constexpr bool widens = sizeof(typename Args::KeyTile::Element) == 1, splits = pk::is_split<KeyBuffer>;

  struct Rings { Pipeline pipeline; };
  struct WithOneBuffer : Rings { union { KeyBuffer keys; ValueBuffer values; }; };
  struct WithBuffers : Rings { KeyBuffer keys; ValueBuffer values; };
  using Shared = pk::Select<!widens && !splits, Rings, pk::Select<C::shares_buffer, WithOneBuffer, WithBuffers>>;
  using Sums = pk::SumsOf<Team, Element, Job::queries, Job::value_size>;
  using PerRow = pk::PerRowOf<Team, Job::queries>;

  template <class K, class V, class Q, class... Mask>
  static PK_DEVICE void attend(const Args& args, const Job& job, Block& block, Team& team, K k, V v, Q q, Mask... mask) {
    team.allow_tf32(C::tf32);
    const ForwardElements<C> elements{team, args, job};
    auto softmax = elements.new_softmax();
    pk::TileOf<Team, float, Job::queries, Job::keys> s;
    pk::OperandOf<Team, Element, Job::queries, Job::keys> p;
    Sums o = {};
    PerRow normalizer;

    const auto scores = pk::stage(s, k, [&] {
      team.template multiply_part<0, C::depth>(s, q.tile(), pk::transposed(k.tile()));
    }).holding(q);
    const auto weights = [&](int step) {
      elements.apply_options(s, step, mask...);
      softmax.update(team, s);
      if (C::dropout) elements.drop_out(s, step);
      if constexpr (C::relays) block.relay(softmax.scores_scale, s);
    };
    const auto values = pk::stage(o, v, [&] { team.mma(o, p, v.tile()); }).after([&](bool is_first) {
      if (!is_first) softmax.rescale(team, o);
      team.to_operand(p, s);
    });
    pk::software_pipeline(in_step(block, team), job.tiles.count, scores, weights, values,
                          [&] { normalizer = elements.finish(softmax); });
    if constexpr (C::relays) block.relay(normalizer);
    write(args, job, block, team, o, normalizer);
  }

  static PK_DEVICE void run(const Args& args, Shared& shared) {
    if (pk::thread_index() == 0) args.k.prefetch(), args.q.prefetch(), args.v.prefetch();
    pk::await_earlier_kernels();
    const auto describe = [&](int number) { return Job::describe(args, number); };
    const auto loads = [&](const Job& job) { return job.loads(args); };
    shared.pipeline.run(args.jobs, describe, loads, [&](const Job& job, Block& block, auto keys, auto... others) {
      if constexpr (widens) {
        Widener<C, Block, KeyBuffer, decltype(keys)> widener(args, job, args.k_scale, block, shared.keys, keys);
        with_keys(args, shared, job, block, widener.reader(), others...);
      } else if constexpr (C::latent || splits) {
        with_keys(args, shared, job, block, keys, others...);
      } else {
        attend(args, job, block, block, keys, others...);
      }
    });
  }

 private:
  // The waves that go through attend() together.
  static PK_DEVICE auto& in_step(Block& block, Team& team) {
    if constexpr (C::relays) return team;
    else return block;
  }

  static PK_DEVICE void write(const Args& args, const Job& job, Block& block, Team& team, const Sums& o,
                              const PerRow& normalizer) {
    const auto normalized = [&](float x, pk::Position at) { return x * normalizer[at]; };
    const auto out = pk::in_whole_vectors<C::whole_vectors>(job.output(args));
    if constexpr (C::latent) block.one_side_at_a_time([&] { team.write(out, o, normalized); });
    else team.write(out, o, normalized);
  }

  // In place of attend(), for a team that has its weights from the first.
  template <class K, class V, class Q>
  static PK_DEVICE void follow(const Args& args, const Job& job, Block& block, Team& team, K k, V v, Q q) {
    Sums o = {};
    if (job.tiles.count > 0) q.acquire(), q.release();
    PK_ROLLED for (int step = 0; step < job.tiles.count; ++step) {
      k.acquire();
      const PerRow scale = block.relayed_factors();
      team.for_each(o, [&](float& x, pk::Position at) { x *= scale[at]; });
      team.mma(o, block.relayed_weights(), v.tile());
      team.wait(o);
      v.release();
    }
    write(args, job, block, team, o, block.relayed_factors());
  }

  template <class K, class Q>
  static PK_DEVICE void with_keys(const Args& args, Shared&, Job job, Block& block, K keys, Q q) {
    job.slice = block.side;
    const KeptKeys<K> k{keys};
    const ValuesInKeys<Job::value_size, K> v{keys, job.slice};
    if constexpr (C::relays)
      if (block.side > 0) return follow(args, job, block, block.team, k, v, q);
    attend(args, job, block, block.team, k, v, q);
  }

  template <class K, class V, class Q>
  static PK_DEVICE void with_keys(const Args& args, Shared& shared, const Job& job, Team& team, K k, V v, Q q) {
    if constexpr (widens) {
      Widener<C, Team, ValueBuffer, V> widener(args, job, args.v_scale, team, shared.values, v);
      attend(args, job, team, team, k, widener.reader(), q);
    } else {
      attend(args, job, team, team, Splitter<Team, KeyBuffer, K>{team, shared.keys, k},
             Splitter<Team, ValueBuffer, V>{team, shared.values, v}, q);
    }
  }
};

}  // namespace attention
