// The arithmetic between the products of one step of the backward pass, on tiles that have a row for each key.
//
// Config: waves, mask_gradient, compensates_mask.
#pragma once
#include "attention/backward_job.h"
#include "lib/compensated_sum.h"

namespace attention {

template <class C> struct BackwardElements {
  using Team = pk::Team<C::waves / C::wave_cols, C::wave_cols>;
  using Job = BackwardJob<C>;
  using Scores = pk::TileOf<Team, float, Job::keys, Job::queries>;
  using Statistics = typename C::StatisticsRing::Tile;

  Team& team;
  const BackwardArgs<C>& args;
  const Job& job;
  const BackwardStep step;
  Scores slope_of_cap;

  PK_DEVICE Pair pair(pk::Position at) const { return {step.head, step.first_query + at.col, step.first_key + at.row}; }

  template <class Tile> static PK_DEVICE float entry_of(const Tile& mask, pk::Position at) {
    const pk::uint32 query = at.col;
    return float(mask.at(query % 8, at.row)[query / 8 * 8 * Tile::panel_cols]);
  }

  // Turns products into weights. A dropped weight is marked by its sign. `mask` is its ring's reader, if any.
  template <class... Mask> PK_DEVICE void weigh(Scores& scores, const Statistics& statistics, Mask... mask) {
    const Sequence<C>& sequence = job.sequence;
    if (C::scale_first)
      team.for_each(scores, slope_of_cap, [&](float& s, float& slope, pk::Position at) {
        s = args.scoring.rescored(s, sequence, pair(at), slope);
      });
    (mask.acquire(), ...);
    if (step.reads_mask)
      team.for_each(scores, [&](float& s, pk::Position at) {
        if constexpr (C::stages_mask) s = with_entry(s, entry_of(mask.tile()..., at));
        else s = args.scoring.masked(s, sequence, pair(at));
      });
    (mask.release(), ...);
    if (!args.sequences.all_see(sequence, step.first_query, step.first_query + Job::queries - 1,
                                {step.first_key, step.first_key + Job::keys}))
      team.for_each(scores, [&](float& s, pk::Position at) {
        const int key = step.first_key + at.row;
        const Span seeing = args.sequences.queries_that_see(sequence, key, key);
        const int begin = key < sequence.keys ? seeing.begin - step.first_query : Job::queries;
        if (at.col < begin || (C::window && at.col >= seeing.end - step.first_query)) s = -pk::infinity();
      });

    const Dropout dropout(args.scoring, sequence);
    team.for_each(scores, [&](float& s, pk::Position at) {
      const float offset = *statistics.at(offset_row, at.col);
      const float residual = C::keeps_residual ? *statistics.at(residual_row, at.col) : 0.0f;
      if (!C::scale_first) s = pk::exp2(pk::fma(s, args.scoring.scale * pk::log2_e, offset));
      else if (sizeof(typename C::Element) == 4) s = pk::exp(s + offset - residual);
      else s = pk::exp2((s + offset - residual) * pk::log2_e);
      if (C::dropout && !dropout.keeps(pair(at))) s = -s;
    });
  }

  PK_DEVICE Scores surviving(Scores weights) const {
    if (C::dropout) team.for_each(weights, [](float& p, pk::Position) { p = p < 0.0f ? 0.0f : p; });
    return weights;
  }

  // Turns dP into dS.
  template <class Weights>
  PK_DEVICE void differentiate(Scores& gradients, const Weights& weights, const Statistics& statistics) const {
    const float counts = sees_lone_keys(args.sequences, job.sequence) ? 0.0f : 1.0f;
    team.for_each(gradients, weights, [&](float& g, float p, pk::Position at) {
      if (C::dropout) g = p < 0.0f ? 0.0f : g * args.scoring.kept_scale, p = pk::abs(p);
      g = p * pk::fma(g, counts, -*statistics.at(delta_row, at.col));
      const Pair here = pair(at);
      if (C::mask_gradient && job.slice == 0 && here.query < job.sequence.queries && here.key < job.sequence.keys)
        pk::CompensatedSum<C::compensates_mask>::add_atomically(
            args.mask_gradient.at(job.sequence.number, here.head, here.query, here.key), g);
    });
    if (C::softcap) team.for_each(gradients, slope_of_cap, [](float& g, float slope, pk::Position) { g *= slope; });
  }
};

}  // namespace attention
