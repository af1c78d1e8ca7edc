// A team is a grid of waves that owns register tiles and works on them together. Provisional.
#pragma once

namespace pk {

// Shared memory through which each wave rearranges its registers.
template <int Waves> struct alignas(Atom::writes_directly ? 1 : 1024) TeamScratch {
  uint8 bytes[Waves][Atom::writes_directly ? 1 : 16 * 128];
};

template <int WaveRows, int WaveCols = 1> class Team {
  using Engine = Multiplier<WaveRows, WaveCols>;
  using Writer = detail::TeamWriter<Team>;
  friend Writer;

  template <int Size, int Waves> struct Share {
    static_assert(Size % (16 * Waves) == 0, "each wave takes a multiple of 16 rows and columns");
    static constexpr int blocks = Size / (16 * Waves);
  };

 public:
  static constexpr int waves = WaveRows * WaveCols, threads = waves * wave_size;

  // Whether a product goes on after mma() returns. That is for software_pipeline() to act on.
  static constexpr bool asynchronous = Engine::asynchronous;

  using Scratch = TeamScratch<waves>;
  // If not, only its writes use the scratch, and teams that take turns to write may share one.
  static constexpr bool works_in_scratch = Atom::works_in_scratch;

  template <class T, int Rows, int Cols>
  using Tile = RegisterTile<T, Share<Rows, WaveRows>::blocks, Share<Cols, WaveCols>::blocks>;
  // Of products whose right factor is a tile of T that is not transposed(). Their columns lie in whatever order is
  // quickest for that, so they can be changed and written, but not stored or made an operand.
  template <class T, int Rows, int Cols>
  using Sums = RegisterTile<Sum<T>, Share<Rows, WaveRows>::blocks, Share<Cols, WaveCols>::blocks,
                            power_of_two_in(Share<Cols, WaveCols>::blocks, Atom::most_weave<T>)>;
  template <class T, int Rows, int Cols> using Held = HeldTile<T, Share<Rows, WaveRows>::blocks, Cols>;
  template <class T, int Rows, int Cols>
  using Operand = OperandTile<T, typename Engine::template Piece<T>, Share<Rows, WaveRows>::blocks, Cols / 16>;
  template <int Rows> using PerRow = RowVector<Share<Rows, WaveRows>::blocks>;

  // A block may hold several teams, each with its own scratch.
  PK_DEVICE explicit Team(Scratch& scratch)
      : wave_(uniform(thread_index() / wave_size) % waves), lane_(thread_index() % wave_size),
        scratch_(scratch.bytes[wave_]), engine_(Atom(lane_, scratch_), wave_) {}

  // The same waves in another grid.
  template <class Other> PK_DEVICE Other regrouped() const {
    Other other(*reinterpret_cast<Scratch*>(scratch_ - wave_ * sizeof(Scratch::bytes[0])));
    other.allow_tf32(engine_.float_terms < 3);
    return other;
  }

  // The team of consecutive waves that this one is in, if this team is cut into such. They are numbered from 0.
  template <class Part> PK_DEVICE Part subteam() const {
    Part part(*reinterpret_cast<typename Part::Scratch*>(scratch_ - wave_ % Part::waves * sizeof(Scratch::bytes[0])));
    part.allow_tf32(engine_.float_terms < 3);
    return part;
  }
  PK_DEVICE int wave() const { return wave_; }

  // Lets float products be no more exact than TF32's, which halves their cost. Give it a constant.
  PK_DEVICE void allow_tf32(bool allowed) { engine_.float_terms = allowed ? 2 : 3; }

  // Makes products work their addresses out again. In a loop with many, keeping them all would spill registers.
  PK_DEVICE void forget_addresses() {
    if constexpr (!asynchronous) *this = afresh();
  }

  // ---- Products. `a` is a shared tile or an Operand, `b` a shared tile; shared ones may be transposed().

  // Starts sum += a b. Until wait(), leave all three alone.
  template <class Acc, class A, class B> PK_DEVICE void mma(Acc& sum, const A& a, const B& b) {
    start<true, 0, B::rows>(sum, a, b);
  }

  // Starts product = a b.
  template <class Acc, class A, class B> PK_DEVICE void multiply(Acc& product, const A& a, const B& b) {
    start<false, 0, B::rows>(product, a, b);
  }

  // The same over Depth elements of the inner dimension, from First on.
  template <int First, int Depth, class Acc, class A, class B>
  PK_DEVICE void multiply_part(Acc& product, const A& a, const B& b) {
    start<false, First, First + Depth>(product, a, b);
  }

  template <int First, int Depth, class Acc, class A, class B>
  PK_DEVICE void mma_part(Acc& sum, const A& a, const B& b) {
    start<true, First, First + Depth>(sum, a, b);
  }

  // Returns when all but the newest `Pending` products are done. Name the tiles that you are about to read.
  template <int Pending = 0, class... Acc> PK_DEVICE void wait(Acc&... done) {
    engine_.template wait<Pending>(done...);
  }

  // Starts the products in `start_products` when the matrix unit is this wave's, so that some of the team
  // multiplies while the rest does other work. Every wave must take every turn.
  template <class F> PK_DEVICE void in_turn(F start_products) { engine_.in_turn(start_products); }

  // ---- Elements

  // Calls f(element&, Position) on this lane's share.
  template <class Acc, class F> PK_DEVICE void for_each(Acc& tile, F f) const {
    const Team me = afresh();
    PK_UNROLL for (int i = 0; i < Acc::row_blocks; ++i)
      PK_UNROLL for (int j = 0; j < Acc::col_blocks; ++j)
        PK_UNROLL for (int e = 0; e < Atom::elements; ++e) f(tile.x[i][j][e], me.template position<Acc>(i, j, e));
  }

  // Calls f(element&, other's element, Position).
  template <class Acc, class Other, class F> PK_DEVICE void for_each(Acc& tile, Other& other, F f) const {
    static_assert(Acc::row_blocks == Other::row_blocks && Acc::col_blocks == Other::col_blocks, "shapes differ");
    static_assert(Acc::is_sums == Other::is_sums, "Sums go only with Sums");
    const Team me = afresh();
    PK_UNROLL for (int i = 0; i < Acc::row_blocks; ++i)
      PK_UNROLL for (int j = 0; j < Acc::col_blocks; ++j)
        PK_UNROLL for (int e = 0; e < Atom::elements; ++e)
          f(tile.x[i][j][e], other.x[i][j][e], me.template position<Acc>(i, j, e));
  }

  template <class Acc> PK_DEVICE void fill(Acc& tile, typename Acc::Element value) const {
    for_each(tile, [&](auto& x, Position) { x = value; });
  }

  // Calls f(Position) for each row that this lane has a share of. `col` is 0 in just one of the sharers.
  template <int RowBlocks, class F> PK_DEVICE void for_each_row(const RowVector<RowBlocks>&, F f) const {
    PK_UNROLL for (int i = 0; i < RowBlocks; ++i)
      PK_UNROLL for (int s = 0; s < Atom::slots; ++s)
        f(position<RegisterTile<float, RowBlocks, 1>>(i, 0, Atom::first_element(s)));
  }

  // Combines the copies that the sharers of each row hold, and gives all of them the result.
  template <int RowBlocks, class Op> PK_DEVICE void reduce_rows(RowVector<RowBlocks>& rows, Op op) const {
    static_assert(WaveCols == 1, "rows are reduced within a wave, so the team must not split columns");
    PK_UNROLL for (int i = 0; i < RowBlocks; ++i) atom().reduce_rows(rows.x + i * Atom::slots, op);
  }

  // A copy in as few registers as T needs, which for_each() can read beside another tile.
  template <class T, class Acc> PK_DEVICE auto rounded(const Acc& tile) const {
    static_assert(!Acc::is_sums, "Sums cannot be rounded");
    RoundedTile<T, Acc::row_blocks, Acc::col_blocks> copy;
    PK_UNROLL for (int i = 0; i < Acc::row_blocks; ++i)
      PK_UNROLL for (int j = 0; j < Acc::col_blocks; ++j)
        copy.x[i][j] = Vector<T, Atom::elements>::of([&](int e) { return tile.x[i][j][e]; });
    return copy;
  }

  // Rounds an accumulator into the left factor of another product.
  template <class A, class Acc> PK_DEVICE void to_operand(A& operand, const Acc& tile) const {
    static_assert(WaveCols == 1, "a left factor needs whole rows, so the team must not split columns");
    static_assert(A::row_blocks == Acc::row_blocks && A::cols == 16 * Acc::col_blocks, "shapes differ");
    static_assert(!Acc::is_sums, "Sums cannot be made an operand");
    PK_UNROLL for (int i = 0; i < Acc::row_blocks; ++i)
      PK_UNROLL for (int j = 0; j < Acc::col_blocks; ++j)
        operand.x[i][j] = engine_.template to_piece<typename A::Element, Side::left>(tile.x[i][j]);
  }

  // Fills Cols columns of a left factor, from First on, with value(slot, n): the n-th of those elements of
  // dealt_row(slot) that go to this lane's seat.
  template <int First, int Cols, class A, class F> PK_DEVICE void deal(A& operand, F value) const {
    static_assert(WaveCols == 1, "a left factor needs whole rows, so the team must not split columns");
    PK_UNROLL for (int i = 0; i < A::row_blocks; ++i)
      PK_UNROLL for (int j = 0; j < Cols / 16; ++j) {
        float block[Atom::elements];
        const int before = 16 / Dealing::seats * j;
        atom().deal(block, [&](int slot, int n) { return value(i * Dealing::slots + slot, before + n); });
        operand.x[i][First / 16 + j] = engine_.template to_piece<typename A::Element, Side::left>(block);
      }
  }

  // The same with a word for each two bfloat16s, where Dealing::in_pairs allows.
  template <int First, int Cols, class A, class F> PK_DEVICE void deal_pairs(A& operand, F pair) const {
    PK_UNROLL for (int i = 0; i < A::row_blocks; ++i)
      PK_UNROLL for (int j = 0; j < Cols / 16; ++j)
        Select<sizeof(A) != 0, Atom, void>::deal_pairs(operand.x[i][First / 16 + j], [&](int slot, int n) {
          return pair(i * Dealing::slots + slot, 8 / Dealing::seats * j + n);
        });
  }

  PK_DEVICE int seat() const { return atom().dealt_seat(); }
  PK_DEVICE int dealt_row(int slot) const {
    return (slot / Dealing::slots * WaveRows + wave_) * 16 + atom().dealt_row(slot % Dealing::slots);
  }

  // ---- Memory

  // From a shared tile, which may be transposed().
  template <class Acc, class Shared> PK_DEVICE void load(Acc& tile, const Shared& from) const {
    static_assert(!Acc::is_sums, "Sums cannot be loaded");
    const Team me = afresh();
    const Placement place = placement<Acc>();
    PK_UNROLL for (int i = 0; i < Acc::row_blocks; ++i)
      PK_UNROLL for (int j = 0; j < Acc::col_blocks; ++j) {
        const int row = place.row + i * place.row_step, col = place.col + 16 * j;
        const auto keep = [&](int e, auto x) { tile.x[i][j][e] = convert<typename Acc::Element>(x); };
        if constexpr (Atom::left_lies_as_sums && sizeof(typename Shared::Element) == 2) {
          const auto block = me.atom().template load<Side::left, !Shared::is_transposed>(from.stored(), row, col);
          PK_UNROLL for (int e = 0; e < Atom::elements; ++e) keep(e, block.as_float(e));
        } else {
          detail::read_block(me.atom(), from, row, col, keep);
        }
      }
  }

  // For pipelines: a left factor that stays in registers.
  template <class HeldType, class From> PK_DEVICE void hold(HeldType& held, const From& from) const {
    engine_.hold(held, from, placement<RegisterTile<float, HeldType::row_blocks, 1>>());
  }

  // Into a shared tile. Other waves, and products, may read it after the next sync().
  template <class Shared, class Acc> PK_DEVICE void store(Shared& to, const Acc& tile) const {
    static_assert(!Acc::is_sums, "Sums cannot be stored");
    const Team me = afresh();
    PK_UNROLL for (int i = 0; i < Acc::row_blocks; ++i)
      PK_UNROLL for (int j = 0; j < Acc::col_blocks; ++j) {
        const Placement place = placement<Acc>();
        const int row = place.row + i * place.row_step, col = place.col + 16 * j;
        if constexpr (detail::is_turned<Shared>) engine_.store_turned(to.tile, row, col, tile.x[i][j]);
        else me.store_block(to, row, col, [&](int e) { return tile.x[i][j][e]; });
      }
  }

  // From a shared tile of floats. Products may read it after the next sync().
  template <int Rows, int Cols, class Floats> PK_DEVICE void split(SplitTile<Rows, Cols>& to, const Floats& from) const {
    constexpr int width = vector_size<bfloat16>, count = Rows * Cols / width;
    const uint32 thread = opaque(wave_ * wave_size + lane_) % threads;
    PK_UNROLL for (int first = 0; first < count; first += threads) {
      const int row = (first + thread) % Rows, col = (first + thread) / Rows * width;
      if (count % threads != 0 && col >= Cols) continue;
      const Vector<float, 4> given[] = {load_vector<4>(from.at(row, col)), load_vector<4>(from.at(row, col + 4))};
      float rest[width];
      PK_UNROLL for (int e = 0; e < width; ++e) rest[e] = given[e / 4][e % 4];
      PK_UNROLL for (int t = 0; t < 3; ++t)
        if (t < engine_.float_terms) store_vector(to.terms[t][0].at(row, col), detail::take_term(rest));
    }
  }

  // Writes f(element, Position) to global memory.
  template <class ViewType, class Acc, class F> PK_DEVICE void write(const ViewType& to, const Acc& tile, F f) const {
    // One test for the whole tile keeps the usual case's code together, and so quick to fetch.
    if constexpr (is_in_vectors<ViewType>) Writer::template write_as<true>(*this, to, tile, f);
    else if (to.is_vectorised()) Writer::template write_as<true>(*this, to, tile, f);
    else Writer::template write_as<false>(*this, to, tile, f);
  }

  template <class ViewType, class Acc> PK_DEVICE void write(const ViewType& to, const Acc& tile) const {
    write(to, tile, [](auto x, Position) { return x; });
  }

  // Writes the tile's transpose to global memory.
  template <class ViewType, class Acc> PK_DEVICE void write_transposed(const ViewType& to, const Acc& tile) const {
    using T = Plain<decltype(*to.data)>;
    static_assert(!Acc::is_sums, "Sums cannot be transposed");
    if constexpr (!Atom::writes_directly)
      if (to.is_vectorised()) return Writer::write_transposed_staged(*this, to, tile);
    for_each(tile, [&](auto x, Position at) {
      if (at.col < to.rows && at.row < to.cols) *to.at(at.col, at.row) = convert<T>(x);
    });
  }

  // Adds a float tile atomically to as many floats of global memory, which keep it in the order that is fastest for
  // that. The same kind of team can read_sum() it in a later kernel.
  template <class Acc> PK_DEVICE void add_to_sum(float* sum, const Acc& tile) const {
    sum += first_of_sum<Acc>();
    for_each_group(tile, [&](const float* x, int at) { Engine::add(sum + at, x); });
  }

  template <class Acc> PK_DEVICE void read_sum(Acc& tile, const float* sum) const {
    sum += first_of_sum<Acc>();
    for_each_group(tile, [&](float* x, int at) {
      const auto group = load_vector<Engine::add_width>(sum + at);
      PK_UNROLL for (int e = 0; e < group.size; ++e) x[e] = group[e];
    });
  }

  // A barrier for shared memory, for a team that is a single wave or has its block (or pipeline) to itself.
  PK_DEVICE void sync() const {
    if constexpr (waves == 1) sync_wave();
    else Engine::sync(threads);
  }

 private:
  PK_DEVICE const Atom& atom() const { return engine_.atom; }

  // A copy whose positions are worked out afresh. Hoisted out of a kernel's loop, they would crowd its registers.
  PK_DEVICE Team afresh() const {
    Team copy = *this;
    copy.engine_.atom.lane = copy.lane_ = opaque(lane_) % wave_size;
    copy.engine_.atom.forget_coordinates();
    return copy;
  }

  // Consecutive waves take consecutive blocks of 16 rows, which is what a product over several waves needs.
  template <class Acc> PK_DEVICE Placement placement() const {
    return {wave_ % WaveRows * 16, WaveRows * 16, WaveCols == 1 ? 0 : wave_ / WaveRows * Acc::col_blocks * 16};
  }

  template <class Acc> PK_DEVICE Position position(int i, int j, int e) const {
    const Placement place = placement<Acc>();
    const int turn = j % Acc::weave, col = 16 * (j - turn) + Acc::weave * atom().col(e) + turn;
    return {place.row + i * place.row_step + atom().row(e), place.col + col, i * Atom::slots + Atom::slot(e)};
  }

  template <bool Add, int Begin, int End, class Acc, class A, class B>
  PK_DEVICE void start(Acc& sum, const A& a, const B& b) {
    using T = typename B::Element;
    static_assert(detail::format_of<T> == detail::format_of<typename A::Element>, "the factors' types differ");
    static_assert(is_same<typename Acc::Element, Sum<T>>, "int8 products are summed in int32, all others in float");
    static_assert(A::cols == B::rows && B::cols == Acc::col_blocks * 16 * WaveCols, "the shapes do not multiply");
    if constexpr (in_registers<A>) static_assert(A::row_blocks == Acc::row_blocks, "the shapes do not multiply");
    else static_assert(A::rows == Acc::row_blocks * 16 * WaveRows, "the shapes do not multiply");
    static_assert(0 <= Begin && Begin < End && End <= B::rows, "the part lies outside the inner dimension");
    static_assert((Begin | End) % Atom::depth<T> == 0, "the inner dimension is a multiple of 16, and of 32 for int8");
    static_assert(!Acc::is_sums || !B::is_transposed, "Sums are for a right factor that is not transposed");
    engine_.template start<Add, Begin, End>(sum, a, b, placement<Acc>());
  }

  // The lanes' groups lie side by side.
  template <class Acc> PK_DEVICE int first_of_sum() const {
    return wave_ * Acc::row_blocks * Acc::col_blocks * 256 + lane_ * Engine::add_width;
  }

  // Calls f(the elements of one atomic addition, their offset from the lane's first).
  template <class Acc, class F> PK_DEVICE void for_each_group(Acc& tile, F f) const {
    constexpr int blocks = Acc::row_blocks * Acc::col_blocks;
    PK_UNROLL for (int n = 0; n < blocks; ++n)
      PK_UNROLL for (int e = 0; e < Atom::elements; e += Engine::add_width)
        f(&tile.x[n / Acc::col_blocks][n % Acc::col_blocks][e], 256 * n + wave_size * e);
  }

  template <class Shared, class F> PK_DEVICE void store_block(Shared& to, int row, int col, F element) const {
    using T = typename Shared::Element;
    constexpr int run = min(Atom::run, Shared::run);
    if (engine_.store_at_once(to, row, col, element)) return;
    PK_UNROLL for (int e = 0; e < Atom::elements; e += run) {
      T* address = to.at(row, col, atom().row(e), atom().col(e));
      if constexpr (run == 1) detail::note_access(address, sizeof(T), true), *address = convert<T>(element(e));
      else store_vector(address, Vector<T, run>::of([&](int n) { return element(e + n); }));
    }
  }

  int wave_, lane_;
  uint8* scratch_;
  Engine engine_;
};

// A team's types, for templates, where naming its members takes more words.
template <class TeamType, class T, int Rows, int Cols> using TileOf = typename TeamType::template Tile<T, Rows, Cols>;
template <class TeamType, class T, int Rows, int Cols> using SumsOf = typename TeamType::template Sums<T, Rows, Cols>;
template <class TeamType, class T, int Rows, int Cols>
using OperandOf = typename TeamType::template Operand<T, Rows, Cols>;
template <class TeamType, int Rows> using PerRowOf = typename TeamType::template PerRow<Rows>;

}  // namespace pk
