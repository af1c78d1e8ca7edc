// What the two kernels that go through a sequence's chunks in order share: their jobs, and the state.
//
// A job has one head of one sequence, and a slice of the values. It keeps the state transposed, a row for each value
// feature. That makes the state a left factor where it lies, and leaves the waves nothing to tell each other.
//
// Config: waves; stages; part, the columns of the state in one tile; operands, the parts that are such at a time;
// exact, to record states in fp32 too; and that of solver.h.
#pragma once
#include "delta_rule/solver.h"

namespace delta_rule {

template <class C> constexpr int slice_size = 16 * C::waves;
template <class C> using ValueTile = pk::SharedTile<typename C::Element, C::chunk, slice_size<C>>;
template <class C> using ScanTeam = pk::Team<C::waves>;
template <class C> using ValuesByTokens = pk::TileOf<ScanTeam<C>, float, slice_size<C>, C::chunk>;
template <class C> using ValuesOperand = pk::OperandOf<ScanTeam<C>, typename C::Element, slice_size<C>, C::chunk>;

// Rings of q, k and v, and then of those tiles. With none, v comes by itself, as it is wanted later than q and k.
template <class C, class... Tiles>
using ScanPipeline =
    pk::Pipeline<pk::Holding<ScanTeam<C>, 128>, pk::Ring<KeyTile<C>, C::stages>, pk::Ring<KeyTile<C>, C::stages, true>,
                 pk::Ring<ValueTile<C>, C::stages, (sizeof...(Tiles) > 0)>, pk::Ring<Tiles, C::stages, true>...>;
template <class C> using SolvedPipeline = ScanPipeline<C, SquareTile<C>, SquareTile<C>, StateFactors<C::chunk>>;

template <class C> struct ScanArgs {
  PK_FIELDS(
    pk::Source<KeyTile<C>, 4> q, k;                       // [B, Hk, T, D]
    pk::Source<ValueTile<C>, 4> v;                        // [B, H, T, Dv]
    pk::Source<SquareTile<C>, 4> inverses, scores;        // [slots, H, chunk, chunk]
    pk::Source<StateFactors<C::chunk>, 4> state_factors;  // [slots, H, rows, chunk]
    pk::Tensor<const float, 4> first_state;               // [sequences, H, D, Dv]; none for zeros
    pk::Tensor<float, 4> last_state;                      // none if it is not wanted
    pk::Tensor<typename C::Element, 4> out;               // [B, H, T, Dv]
    pk::Tensor<typename C::Element, 4> states;            // [slots, H, Dv, D]: as each chunk finds it
    pk::Tensor<float, 4> exact_states;                    // the same, unrounded
    Sequences<C> sequences;
    pk::Jobs jobs;
  )
};

template <class C, bool Backwards> struct ScanJob {
  using Args = ScanArgs<C>;

  Span span;
  int head, key_head, first_value, chunks;

  static PK_DEVICE ScanJob describe(const Args& args, int number) {
    const int slices = pk::ceil_div(args.v.size(3), slice_size<C>), heads = args.v.size(1);
    const int head = number / slices % heads;
    const Span span = args.sequences.part(number / slices / heads);
    return {span, head, head / (heads / args.k.size(1)), number % slices * slice_size<C>,
            pk::ceil_div(span.tokens(), +C::chunk)};
  }

  PK_DEVICE int chunk(int step) const { return Backwards ? chunks - 1 - step : step; }
  PK_DEVICE int slot(int step) const { return span.first_slot + chunk(step); }

  template <bool Solved> PK_DEVICE auto loads(const Args& args) const {
    const auto q = tokens(args.q, key_head, 0), k = tokens(args.k, key_head, 0);
    const auto v = tokens(args.v, head, first_value);
    if constexpr (!Solved) return pk::loads(q, k, v);
    else return pk::loads(q, k, v, slots(args.inverses), slots(args.scores), slots(args.state_factors));
  }

  PK_DEVICE auto out(const Args& args, int step) const {
    return pk::in_whole_vectors(span.rows_of(args.out, head).from(chunk(step) * C::chunk, first_value));
  }

  PK_DEVICE void write_zeros(const Args& args) const {
    delta_rule::write_zeros(span.rows_of(args.out, head).from(0, first_value), slice_size<C>, ScanTeam<C>::threads);
  }

 private:
  template <class Source> PK_DEVICE auto tokens(const Source& source, int of_head, int col) const {
    const auto corner = [job = *this, of_head, col](int step) {
      return pk::corner(job.span.batch, of_head, job.span.first_row + job.chunk(step) * C::chunk, col);
    };
    return source.tiles(chunks, corner).before_row(span.first_row + span.rows);
  }

  template <class Source> PK_DEVICE auto slots(const Source& source) const {
    return source.tiles(chunks, [job = *this](int step) { return pk::corner(job.slot(step), job.head, 0, 0); });
  }
};

// 16 columns of a shared tile, which is less than a slice may have. Products can read it transposed().
template <class Tile, int First> struct BlockColumn {
  using Element = typename Tile::Element;
  static constexpr int rows = Tile::rows, cols = 16, run = Tile::run, panel_cols = Tile::panel_cols;

  const Tile& tile;

  PK_DEVICE const Element* at(int row, int col) const { return tile.at(row, First + col); }
  PK_DEVICE const Element* at(int block_row, int block_col, int row, int col) const {
    return tile.at(block_row, First + block_col, row, col);
  }
};

// S^T, or its gradient.
template <class C> struct State {
  using Team = ScanTeam<C>;
  using Operand = pk::OperandOf<Team, typename C::Element, slice_size<C>, C::part>;
  static constexpr int parts = C::key_size / C::part, at_once = pk::min(parts, +C::operands);

  pk::TileOf<Team, float, slice_size<C>, C::part> part[parts];

  template <class Job> PK_DEVICE void load(Team& team, const ScanArgs<C>& args, const Job& job) {
    if (C::is_crowded && !args.first_state.data) return void(*this = {});
    for_each(team, args.first_state, job, [](float& x, const float* from, bool exists) { x = exists ? *from : 0.0f; });
  }

  template <class Job> PK_DEVICE void store(Team& team, const ScanArgs<C>& args, const Job& job) {
    if (!args.last_state.data) return;
    for_each(team, args.last_state, job, [](float x, float* to, bool exists) {
      if (exists) *to = x;
    });
  }

  template <class Job> PK_DEVICE void record(Team& team, const ScanArgs<C>& args, const Job& job, int step) {
    const auto write = [&](const auto& states) {
      const auto to = states.matrix(job.slot(step), job.head);
      PK_UNROLL for (int p = 0; p < parts; ++p)
        team.write(pk::in_whole_vectors(to.from(job.first_value, p * C::part)), part[p]);
    };
    write(args.states);
    if constexpr (C::exact) write(args.exact_states);
    // Or the rounded state would stay in registers, for read().
    if constexpr (C::is_crowded && sizeof(typename C::Element) == 2) settle_parts(team);
  }

  // Starts S^T X^T for each pair of a result and a tile X. The last `at_once` products are the last result's.
  // load() fetches what the results will be combined with.
  template <int Count, class F>
  PK_DEVICE void read(Team& team, Operand (&left)[at_once], ValuesByTokens<C> (&results)[Count],
                      const KeyTile<C>* const (&tiles)[Count], F load) const {
    if constexpr (C::is_crowded) read_by_blocks(team, results, tiles), load();
    else pk::software_pipeline(team, [&] { read_by_parts(team, left, results, tiles); }, load);
  }

  PK_DEVICE void decay(Team& team, float factor) {
    PK_UNROLL for (auto& tile : part) team.for_each(tile, [&](float& x, pk::Position) { x *= factor; });
  }

  // Starts S^T += values keys, as `parts` products.
  PK_DEVICE void add(Team& team, const ValuesOperand<C>& values, const KeyTile<C>& keys) {
    if constexpr (C::is_crowded) team.forget_addresses();
    pk::repeat<parts>([&](auto p) { team.mma(part[p], values, pk::slice<C::part>(keys, p)); });
    if constexpr (C::is_crowded) settle_parts(team);
  }

  PK_DEVICE void wait(Team& team) {
    PK_UNROLL for (auto& tile : part) team.wait(tile);
  }

 private:
  PK_DEVICE void settle_parts(Team& team) {
    PK_UNROLL for (auto& tile : part) pk::settle(team, tile);
  }

  template <int Count>
  PK_DEVICE void read_by_parts(Team& team, Operand (&left)[at_once], ValuesByTokens<C> (&results)[Count],
                               const KeyTile<C>* const (&tiles)[Count]) const {
    pk::repeat<parts * Count>([&](auto step) {
      constexpr int turn = decltype(step)::value, held = turn % at_once, n = turn / at_once % Count;
      constexpr int p = turn / (at_once * Count) * at_once + held;
      if constexpr (n == 0 && held == 0 && p > 0) team.wait();
      if constexpr (n == 0 && held == 0)
        PK_UNROLL for (int i = 0; i < at_once; ++i) team.to_operand(left[i], part[p + i]);
      const auto right = pk::transposed(pk::slice<C::part>(*tiles[n], p));
      if constexpr (p == 0) team.multiply(results[n], left[held], right);
      else team.mma(results[n], left[held], right);
    });
  }

  // Only 16 columns of the state are an operand at a time.
  template <int Count>
  PK_DEVICE void read_by_blocks(Team& team, ValuesByTokens<C> (&results)[Count],
                                const KeyTile<C>* const (&tiles)[Count]) const {
    PK_UNROLL for (auto& result : results) result = {};
    pk::repeat<C::key_size / 16>([&](auto block) {
      constexpr int p = 16 * decltype(block)::value / C::part, j = decltype(block)::value % (C::part / 16);
      pk::OperandOf<Team, typename C::Element, slice_size<C>, 16> column;
      team.to_operand(column, pk::block_column(part[p], j));
      PK_UNROLL for (int n = 0; n < Count; ++n) {
        const auto& slice = pk::slice<C::part>(*tiles[n], p);
        team.mma(results[n], column, pk::transposed(BlockColumn<pk::Plain<decltype(slice)>, 16 * j>{slice}));
        pk::settle(team, results[n]);
      }
    });
  }

  template <class T, class Job, class F>
  PK_DEVICE void for_each(Team& team, const pk::Tensor<T, 4>& tensor, const Job& job, F f) {
    const pk::View<T> view = tensor.matrix(job.span.sequence, job.head).from(0, job.first_value);
    const int first = pk::opaque(0);  // or the store's indices would be kept from the load, all through the scan
    PK_UNROLL for (int p = 0; p < parts; ++p)
      team.for_each(part[p], [&](float& x, pk::Position at) {
        const int row = p * C::part + (first + at.col), col = first + at.row;
        f(x, view.at(row, col), row < view.rows && col < view.cols);
      });
  }
};

// A factor for each token, which is a column. Lanes keep only the ones that differ. Load it before waiting for a tile.
template <class C> struct TokenFactors {
  ValuesByTokens<C> tile;

  PK_DEVICE void load(ScanTeam<C>& team, const StateFactors<C::chunk>& factors, state::Row row) {
    team.for_each(tile, [&](float& x, pk::Position at) { x = *factors.at(row, at.col); });
  }
  PK_DEVICE void scale(ScanTeam<C>& team, ValuesByTokens<C>& scaled) const {
    team.for_each(scaled, tile, [](float& x, float factor, pk::Position) { x *= factor; });
  }
};

}  // namespace delta_rule
