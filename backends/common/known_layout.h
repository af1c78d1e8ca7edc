// What follows from knowing where each lane's elements lie. A Layout gives, for 16 x 16 accumulators,
//   elements, slots, run, slot(e), first_element(slot), row(lane, e), col(lane, e), first_sharer, last_sharer
// and for operands, which are 16 lines (rows on the left, columns on the right) of depth<T> elements,
//   count<T, Side>, operand_run<T>, line<T, Side>(lane, e), k<T, Side>(lane, e).
// Unless the Atom has a load() of its own, k(lane, e) is k(lane, 0) + k(0, e), and those two share no bits.
#pragma once

namespace pk::detail {

template <class Layout> struct KnownLayoutAtom : Layout {
  template <class T> static constexpr int depth = sizeof(T) == 1 ? 32 : 16;
  template <class T> static constexpr int wide_depth = depth<T>;  // if more, there is a load_wide()
  template <class T> static constexpr bool reads_swizzled = true;
  template <class T, Side S> using Operand = Vector<T, Layout::template count<T, S>>;

  // What shared tiles do to avoid bank conflicts, beyond spreading each column of vectors. By default, nothing.
  template <class T> static constexpr int block_grain = 16;  // bytes that a BlockwiseTile keeps together
  static constexpr int rows_apart = 0;                       // the distance of two rows that a wave reads together
  static constexpr int tile_gap = 0;                         // bytes between the groups of StaggeredTiles

  static constexpr bool writes_directly = false;    // whether sums go to global memory without the team's scratch
  static constexpr bool left_lies_as_sums = false;  // so that a 16-bit tile is best loaded as a left factor would be
  static constexpr bool multiplies_deeply = false;  // whether mma() is quicker on two operands joined along K
  static constexpr bool works_in_scratch = false;   // whether anything but a write needs that scratch
  static constexpr bool multiplies_tf32 = false;    // if so, there is an mma_tf32()
  static constexpr bool loads_floats = false;       // if so, there is a load_floats()
  template <class T> static constexpr int most_weave = 1;  // if more, there is a load_woven()
  static constexpr int words_ahead = 0;  // of right operands that are read before their products
  static PK_DEVICE void keep_order() {}
  template <class Sums> static PK_DEVICE void settle(Sums&) {}
  template <class F> static PK_DEVICE void in_turn(F multiply) { multiply(); }

  int lane;

  PK_DEVICE explicit KnownLayoutAtom(int lane, void* /*scratch*/ = nullptr) : lane(lane) {}

  PK_DEVICE int row(int e) const { return Layout::row(lane, e); }
  PK_DEVICE int col(int e) const { return Layout::col(lane, e); }
  PK_DEVICE void forget_coordinates() {}  // they follow from `lane`

  // A block that lanes work out for themselves is dealt to them as sums are. See Team::deal.
  static constexpr int dealt_slots = Layout::slots, dealt_run = Layout::run;
  static constexpr bool deals_pairs = false;  // if so, there are fma_of_pairs() and deal_pairs()
  PK_DEVICE int dealt_row(int slot) const { return row(Layout::first_element(slot)); }
  PK_DEVICE int dealt_seat() const { return uint32(col(0)) / dealt_run; }
  template <class F> PK_DEVICE void deal(float (&block)[Layout::elements], F value) const {
    PK_UNROLL for (int e = 0; e < Layout::elements; ++e)
      block[e] = value(Layout::slot(e), e / (dealt_run * dealt_slots) * dealt_run + e % dealt_run);
  }

  template <class Op> PK_DEVICE void reduce_rows(float* rows, Op op) const {
    PK_UNROLL for (int mask = Layout::first_sharer; mask <= Layout::last_sharer; mask *= 2)
      PK_UNROLL for (int s = 0; s < Layout::slots; ++s) rows[s] = op(rows[s], pk::shuffle_xor(rows[s], mask));
  }

  // The operand made of element(line, k).
  template <class T, Side S, class F> PK_DEVICE Operand<T, S> gather(F element) const {
    return Operand<T, S>::of(
        [&](int e) { return element(Layout::template line<T, S>(lane, e), Layout::template k<T, S>(lane, e)); });
  }

  // The operand at (line, k) of any tile whose rows are lines.
  template <Side S, class Tile> PK_DEVICE auto load_in_runs(const Tile& tile, int line, int k) const {
    using T = typename Tile::Element;
    constexpr int run = pk::min(Layout::template operand_run<T>, Tile::run), per_word = Operand<T, S>::per_word;
    Operand<T, S> operand;
    PK_UNROLL for (int e = 0; e < operand.size; e += run) {
      const auto part = load_vector<run>(
          tile.at(line, k, Layout::template line<T, S>(lane, e), Layout::template k<T, S>(lane, e)));
      PK_UNROLL for (int w = 0; w < part.words; ++w) operand.word[e / per_word + w] = part.word[w];
    }
    return operand;
  }

  // The operand at (line, k) of a shared tile whose rows are lines (KMajor) or whose columns are.
  template <Side S, bool KMajor, class Tile> PK_DEVICE auto load(const Tile& tile, int line, int k) const {
    using T = typename Tile::Element;
    if constexpr (KMajor) {
      return load_in_runs<S>(tile, line, k);
    } else {
      return Operand<T, S>::of([&](int e) {
        const int step = Layout::template k<T, S>(0, e), first = Layout::template k<T, S>(lane, 0);
        const T* element = tile.at_step(k + step, line, first, Layout::template line<T, S>(lane, e));
        note_access(element, sizeof(T), false);
        return *element;
      });
    }
  }
};

}  // namespace pk::detail
