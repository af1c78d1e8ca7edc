// How a team's register tiles reach global memory, in whole vectors where they can.
#pragma once

namespace pk::detail {

template <class TeamType> struct TeamWriter {
  template <bool Vectorised, class ViewType, class Acc, class F>
  static PK_DEVICE void write_as(const TeamType& team, const ViewType& to, const Acc& tile, F f) {
    if constexpr (Atom::writes_directly || Acc::weave > 1) write_directly<Vectorised>(team, to, tile, f);
    else write_staged<Vectorised>(team, to, tile, f);
  }

  // For an atom whose lanes each have one row of a block.
  template <bool Vectorised, class ViewType, class Acc, class F>
  static PK_DEVICE void write_directly(const TeamType& team, const ViewType& to, const Acc& tile, F f) {
    using T = Plain<decltype(*to.at(0, 0))>;
    constexpr int weave = Acc::weave, run = min(weave * Atom::run, vector_size<T>), in_group = weave * Atom::elements;
    PK_UNROLL for (int i = 0; i < Acc::row_blocks; ++i) {
      const TeamType me = team.afresh();
      const Position corner = me.template position<Acc>(i, 0, 0);
      const auto mine = to.from(corner.row, corner.col);
      T* const row = mine.at(0, 0);
      PK_UNROLL for (int first = 0; first < Acc::col_blocks * Atom::elements; first += run) {
        const int group = first / in_group * weave, within = first % in_group;
        const int col = me.template position<Acc>(i, group + within % weave, within / weave).col - corner.col;
        const auto values = Vector<T, run>::of([&](int n) {
          const int j = group + (within + n) % weave, e = (within + n) / weave;
          return f(tile.x[i][j][e], me.template position<Acc>(i, j, e));
        });
        if (Vectorised && mine.rows > 0 && col < mine.cols) store_vector(row + col, values);
        PK_UNROLL for (int n = 0; n < run; ++n)
          if (!Vectorised && mine.rows > 0 && col + n < mine.cols) row[col + n] = values[n];
      }
    }
  }

  // By way of the scratch, so that whole lines go out: from block column First on, in the widest spans that it holds.
  template <bool Vectorised, int First = 0, class ViewType, class Acc, class F>
  static PK_DEVICE void write_staged(const TeamType& team, const ViewType& to, const Acc& tile, F f) {
    using T = Plain<decltype(*to.at(0, 0))>;
    constexpr int left = Acc::col_blocks - First, most = 8 / sizeof(T);
    constexpr int span = left >= most ? most : left >= 4 ? 4 : left >= 2 ? 2 : 1;
    using Staged = detail::SwizzledTile<T, 16, 16 * span, detail::Swizzle<Atom::block_grain<T>>>;
    auto& staged = *reinterpret_cast<Staged*>(team.scratch_);
    const Placement place = team.template placement<Acc>();
    PK_UNROLL for (int i = 0; i < Acc::row_blocks; ++i) {
      const TeamType me = team.afresh();
      PK_UNROLL for (int j = First; j < First + span; ++j)
        me.store_block(staged, 0, 16 * (j - First),
                       [&](int e) { return f(tile.x[i][j][e], me.template position<Acc>(i, j, e)); });
      sync_wave();
      copy_out<Vectorised>(me.lane_, to.from(place.row + i * place.row_step, place.col + 16 * First), staged);
      sync_wave();
    }
    if constexpr (span < left) write_staged<Vectorised, First + span>(team, to, tile, f);
  }

  // The scratch takes as many blocks as it can, one under another.
  template <class T, class Acc>
  static PK_DEVICE void write_transposed_staged(const TeamType& team, const View<T>& to, const Acc& tile) {
    constexpr int span = power_of_two_in(Acc::col_blocks, 8 / sizeof(T)), per_row = 16 / vector_size<T>;
    constexpr int at_once = wave_size / per_row, passes = ceil_div(16 * span, at_once);
    using Staged = detail::SwizzledTile<T, 16 * span, 16, detail::Swizzle<16>>;
    auto& staged = *reinterpret_cast<Staged*>(team.scratch_);
    const Placement place = team.template placement<Acc>();
    PK_UNROLL for (int i = 0; i < Acc::row_blocks; ++i)
      PK_UNROLL for (int first = 0; first < Acc::col_blocks; first += span) {
        const TeamType me = team.afresh();
        PK_UNROLL for (int j = 0; j < span; ++j) me.engine_.store_transposed(staged, 16 * j, 0, tile.x[i][first + j]);
        sync_wave();
        const int row = me.lane_ / per_row, col = me.lane_ % per_row * vector_size<T>;
        Vector<T, vector_size<T>> vectors[passes];
        PK_UNROLL for (int n = 0; n < passes; ++n)
          vectors[n] = load_vector<vector_size<T>>(staged.at((n * at_once + row) % Staged::rows, col));
        auto mine = to.from(place.col + 16 * first + row, place.row + i * place.row_step + col);
        PK_UNROLL for (int n = 0; n < passes; ++n, mine.skip_rows(at_once))
          if (mine.rows > 0 && mine.cols > 0 && (at_once <= Staged::rows || row < Staged::rows))
            detail::store_global(mine.at(0, 0), vectors[n]);
        sync_wave();
      }
  }

  template <bool Vectorised, class ViewType, class Staged>
  static PK_DEVICE void copy_out(int lane, const ViewType& to, const Staged& staged) {
    using T = typename Staged::Element;
    constexpr int per_row = Staged::cols / vector_size<T>;
    if constexpr (Vectorised) {
      constexpr int at_once = wave_size / per_row, passes = ceil_div(16, at_once);
      const int row = lane / per_row, col = lane % per_row * vector_size<T>;
      Vector<T, vector_size<T>> vectors[passes];  // all are loaded first, so that no store waits for its own
      PK_UNROLL for (int n = 0; n < passes; ++n)
        vectors[n] = detail::load_runs<Staged>([&](int e) { return staged.at((n * at_once + row) % 16, col + e); });
      auto mine = to.from(row, col);
      PK_UNROLL for (int n = 0; n < passes; ++n, mine.skip_rows(at_once))
        if (mine.rows > 0 && mine.cols > 0 && (at_once <= 16 || row < 16))
          detail::store_global(mine.at(0, 0), vectors[n]);
    } else {
      PK_ROLLED for (int i = lane; i < 16 * Staged::cols; i += wave_size) {
        const int row = i / Staged::cols, col = i % Staged::cols;
        if (row < to.rows && col < to.cols) *to.at(row, col) = *staged.at(row, col);
      }
    }
  }
};

}  // namespace pk::detail
