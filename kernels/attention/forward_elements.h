// What attention's options do between the forward pass's products, and after the last.
//
// Config: waves, sinks, rescales_lazily.
#pragma once
#include "attention/forward_job.h"
#include "lib/online_softmax.h"

namespace attention {

template <class C> struct ForwardElements {
  using Team = pk::Team<C::waves>;
  using Job = ForwardJob<C>;
  using Scores = pk::TileOf<Team, float, Job::queries, Job::keys>;
  using Softmax = pk::OnlineSoftmax<Team, Job::queries, C::rescales_lazily>;
  using PerRow = typename Softmax::PerRow;

  Team& team;
  const ForwardArgs<C>& args;
  const Job& job;

  PK_DEVICE Softmax new_softmax() const {
    Softmax softmax{C::scale_first ? pk::log2_e : args.scoring.scale * pk::log2_e, sizeof(typename C::Element) == 4};
    if ((C::key_counts && job.has_lost_keys) || (C::page_size && job.has_bad_page(args)))
      softmax.row_sum = PerRow(pk::not_a_number());
    return softmax;
  }

  // The cap, the biases and the masks. A hidden score is minus infinity. `mask` is its ring's reader, if it has one.
  template <class... Mask> PK_DEVICE void apply_options(Scores& scores, int step, Mask... mask) const {
    const VisibleTile tile = job.tile(args, step);
    const int first_key = job.first_key(tile);
    const Sequence<C>& sequence = job.sequence;
    float unused;
    if (C::scale_first)
      team.for_each(scores, [&](float& s, pk::Position at) {
        s = args.scoring.rescored(s, sequence, pair(at, first_key), unused);
      });
    (mask.acquire(), ...);
    if (tile.reads_mask)
      team.for_each(scores, [&](float& s, pk::Position at) {
        if constexpr (C::stages_mask) s = with_entry(s, entry_of(mask.tile()..., at));
        else s = args.scoring.masked(s, sequence, pair(at, first_key));
      });
    (mask.release(), ...);
    const Span keys{first_key, first_key + Job::keys};
    if (!args.sequences.all_see(sequence, job.query(0), job.query(Job::queries - 1), keys))
      team.for_each(scores, [&](float& s, pk::Position at) {
        const Span seen = args.sequences.keys_seen(sequence, job.query(at.row), job.query(at.row));
        if (at.col >= seen.end - first_key || (C::window && at.col < seen.begin - first_key)) s = -pk::infinity();
      });
  }

  PK_DEVICE void drop_out(Scores& weights, int step) const {
    const Dropout dropout(args.scoring, job.sequence);
    const int first_key = job.first_key(job.tile(args, step));
    team.for_each(weights, [&](float& p, pk::Position at) { p = dropout.keeps(pair(at, first_key)) ? p : 0.0f; });
  }

  // Writes the lse, and gives what each row's sums are to be multiplied by.
  PK_DEVICE PerRow finish(Softmax& softmax) const {
    PerRow factor, lse, residual;
    team.reduce_rows(softmax.row_sum, pk::Add{});
    team.for_each_row(factor, [&](pk::Position at) {
      const float row_max = softmax.row_max[at] * (C::scale_first ? 1.0f : args.scoring.scale);
      const float sink = C::sinks && job.split == 0 ? *args.sinks.at(job.head(at.row)) : -pk::infinity();
      const auto end = pk::Normalizer::of(row_max, softmax.row_sum[at], sink);
      factor[at] = C::dropout ? end.factor * args.scoring.kept_scale : end.factor;
      lse[at] = end.lse, residual[at] = end.residual;
    });
    team.for_each_row(factor, [&](pk::Position at) {
      if (at.col != 0 || at.row >= job.rows() || (C::slices > 1 && job.slice > 0)) return;
      const int head = job.head(at.row), row = job.sequence.query_row(job.query(at.row));
      *args.lse.at(job.output_batch(args), head, row) = lse[at];
      if (C::keeps_residual || C::split) *args.residual.at(job.output_batch(args), head, row) = residual[at];
    });
    return factor;
  }

 private:
  // A lane's neighbouring entries come in one read.
  template <class Tile> static PK_DEVICE float entry_of(const Tile& mask, pk::Position at) {
    const pk::uint32 col = at.col;
    return pk::load_vector<2>(mask.at(at.row / 8 * 8, col & ~7u, at.row % 8, col & 6)).as_float(col % 2);
  }

  PK_DEVICE Pair pair(pk::Position at, int first_key) const {
    return {job.head(at.row), job.query(at.row), first_key + at.col};
  }
};

}  // namespace attention
