// After the backward pass: scales and rounds the queries' gradient. A block takes one slice of a tile.
//
// Config: Element; waves, queries and slice, as in the backward pass; and that of sequences.h.
#pragma once
#include "attention/query_team.h"
#include "attention/sequences.h"

namespace attention {

template <class C> struct Finish {
  using Element = typename C::Element;
  using QueryTeam = QueryTeamOf<C::waves, C::queries>;
  using Shared = typename QueryTeam::Scratch;
  static constexpr int threads = QueryTeam::threads, resident = 1;

  struct Args {
    PK_FIELDS(
      pk::Tensor<const float, 4> query_sums;  // [B, H, slots, floats]
      pk::Tensor<Element, 4> q_gradient;      // [B, H, Tq, D]
      Sequences<C> sequences;
      float scale;
    )
    static constexpr bool pk_starts_early = true;
  };

  static PK_DEVICE void run(const Args& args, Shared& shared) {
    pk::await_earlier_kernels();
    // Backwards, because the sums that were added to last are likeliest to be in the cache.
    const pk::uint32 heads = args.query_sums.size[1], slots = args.query_sums.size[2];
    const pk::uint32 block = pk::block_count() - 1 - pk::block_index();
    const int head = block % heads, slot = block / heads % slots, batch = block / heads / slots;
    const int slice = pk::block_index(1);
    const Slot<C> place = args.sequences.query_slot(batch, slot, C::queries);

    QueryTeam team(shared);
    pk::SumsOf<QueryTeam, Element, C::queries, C::slice> sums;
    team.read_sum(sums, args.query_sums.at(batch, head, slot, slice * C::queries * C::slice));
    pk::View<Element> rows = args.q_gradient.matrix(batch, head).from(place.sequence.query_row(0), 0);
    rows.rows = place.sequence.queries;
    team.write(rows.from(place.tile * C::queries, slice * C::slice), sums,
               [&](float x, pk::Position) { return x * args.scale; });
  }
};

}  // namespace attention
