// A chunk's logits, x weight^T. Each tile notes its rows' statistics, and writes its terms in the factors' type.
//
// If `folded`, a term is exp(logit - shift). The shift is the target's logit unless the tile has one far above it, so a
// row's tiles nearly always agree, and its terms are its gradient but for one factor. That takes bfloat16's range.
// Otherwise a term is logit - shift, where the shift is the tile's highest, and finish.h makes a pass over the terms.
//
// Config: LeftRing, RightRing; wave_rows, and wave_cols, which is 1; tf32; folded.
#pragma once
#include "lib/online_softmax.h"
#include "lib/product.h"
#include "linear_loss/chunk.h"

namespace linear_loss {

template <class C> struct Logits {
  using Team = pk::Team<C::wave_rows, C::wave_cols>;
  using Left = pk::Factor<typename C::LeftRing>;
  using Right = pk::Factor<typename C::RightRing>;
  using Shared = pk::Product<Team, Left, Right, sizeof(typename Left::Element) == 4>;
  using T = typename Left::Element;
  using PerRow = pk::PerRowOf<Team, Shared::rows>;
  static constexpr int threads = Shared::threads, resident = 1;
  static constexpr float largest_sum = 0x1p48f;  // leaves room for sums of these, and for the factor that undoes them
  static constexpr float largest_shift = 256;    // beyond it, rounding the shift would show in the terms

  struct Args {
    PK_FIELDS(
      typename Left::Source rows;
      typename Right::Source weight;
      Chunk chunk;
      const int* cols;
      const float *chosen, *bias;
      float softcap;
      int smooths;
      pk::Tensor<float, 3> statistics;  // [rows, tiles across, Statistic]
      pk::Tensor<T, 2> terms;           // empty if no gradient is wanted
      pk::Jobs jobs;
    )
    static constexpr bool pk_starts_early = true;
  };

  static PK_DEVICE void run(const Args& args, Shared& product) {
    pk::await_earlier_kernels();
    const auto describe = [&](int number) {
      pk::ProductJob job = Shared::job(number, args.rows, args.weight);
      if (job.row >= args.chunk.live()) job.steps = 0;
      return job;
    };
    product.run(args.jobs, describe, args.rows, args.weight, [&](const pk::ProductJob& job, Team& team, auto multiply) {
      PerRow chosen, target;  // the latter is a column, and holds an int's bits
      team.for_each_row(chosen, [&](pk::Position at) {
        const int row = pk::min(job.row + at.row, args.chunk.size - 1);
        chosen[at] = args.chosen[row], target[at] = pk::bit_cast<float>(args.cols[row]);
      });
      team.allow_tf32(C::tf32);
      auto logits = multiply();
      if (job.row < args.chunk.live()) summarise(args, job, team, logits, chosen, target);
    });
  }

  static PK_DEVICE void summarise(const Args& args, const pk::ProductJob& job, Team& team, typename Shared::Sums& tile,
                                  const PerRow& chosen, const PerRow& target) {
    const int width = args.weight.size(0) - job.col;
    const auto own_col = [&](pk::Position at) { return pk::bit_cast<int>(target[at]) - job.col; };
    const auto hide = [&](const PerRow& with) {  // the target's column, and those past the end. Few tiles have any
      bool is_due = width < Shared::cols;
      team.for_each_row(target, [&](pk::Position at) { is_due |= pk::uint32(own_col(at)) < Shared::cols; });
      if (!is_due) return;
      team.for_each(tile, [&](float& x, pk::Position at) {
        if (at.col >= width || at.col == own_col(at)) x = with[at];
      });
    };
    const auto note = [&](Statistic which, const PerRow& values) {
      team.for_each_row(values, [&](pk::Position at) {
        if (at.col == 0 && job.row + at.row < args.chunk.size)  // an address worked out early would be spilled
          *args.statistics.at(pk::opaque(job.row) + at.row, job.col / Shared::cols, int(which)) = values[at];
      });
    };

    if (args.bias)
      team.for_each(tile, [&](float& x, pk::Position at) { x += args.bias[job.col + pk::min(at.col, width - 1)]; });
    if (!C::folded && args.softcap > 0.0f)
      team.for_each(tile, [capped = Softcap(args.softcap)](float& x, pk::Position) { x = capped(x); });
    if (!C::folded && args.smooths) {
      PerRow rises;
      hide(chosen);
      team.for_each(tile, [&](float x, pk::Position at) { rises[at] += x - chosen[at]; });
      team.reduce_rows(rises, pk::Add{});
      note(rise_sum, rises);
    }
    hide(PerRow(-pk::infinity()));

    const auto terms = pk::in_whole_vectors(args.terms.matrix().from(job.row, job.col));
    PerRow shifts = chosen, sums;
    if constexpr (C::folded) {
      // Nearly always the target's logit will do, which spares finding the highest. The sums tell if it did not.
      team.write(terms, tile, [&](float x, pk::Position at) {
        const float term = pk::exp2(pk::fma(x, pk::log2_e, chosen[at] * -pk::log2_e));
        return sums[at] += term, term;
      });
      bool is_sound = true;
      team.for_each_row(sums, [&](pk::Position at) {
        is_sound &= sums[at] < largest_sum && pk::abs(chosen[at]) < largest_shift;
      });
      if (pk::ballot(!is_sound)) {
        pk::settle(team, tile);
        pk::OnlineSoftmax<Team, Shared::rows> softmax{pk::log2_e, true, chosen};
        softmax.update(team, tile);
        team.write(terms, tile);
        shifts = softmax.row_max, sums = softmax.row_sum;
      }
    } else {
      shifts = PerRow(-pk::infinity());
      team.for_each(tile, [&](float x, pk::Position at) { shifts[at] = pk::max(shifts[at], x); });
      team.reduce_rows(shifts, pk::Max{});
      team.write(terms, tile, [&](float x, pk::Position at) {
        const float gap = x - (shifts[at] == -pk::infinity() ? 0.0f : shifts[at]);
        return sums[at] += pk::exp2(gap * pk::log2_e), gap;
      });
    }
    team.reduce_rows(sums, pk::Add{});
    note(shift, shifts), note(exp_sum, sums);
  }
};

}  // namespace linear_loss
