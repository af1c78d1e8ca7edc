// Tile products with wgmma: four waves multiply 64 rows at once, straight from shared memory.
// Each wave holds its 16 rows just as mma.sync would, so everything between products is the Atom's.
#pragma once

namespace pk {

template <int Groups> class WarpgroupMultiplier : public WaveMultiplier {
 public:
  static constexpr bool asynchronous = true;

  PK_DEVICE WarpgroupMultiplier(const Atom& atom, int wave) : WaveMultiplier(atom, wave), group_(wave / 4) {}

  template <bool Add, int Begin, int End, class Acc, class A, class B>
  PK_DEVICE void start(Acc& sum, const A& a, const B& b, Placement place) const {
    if constexpr (is_split<B>) by_terms<Add, Begin, End>(sum, a, b, place);
    else if constexpr (is_same<typename B::Element, float>) WaveMultiplier::start<Add, Begin, End>(sum, a, b, place);
    else issue<Add, Begin, End>(sum, a, b, place);
    isa::wgmma_commit();
  }

  template <int Pending, class... Acc> PK_DEVICE void wait(Acc&... done) const {
    isa::wgmma_wait<Pending>();
    (pin(done), ...);
  }

  // The groups pass a token round, so that one's products run under the others' arithmetic.
  template <class F> PK_DEVICE void in_turn(F start_products) {
    if (Groups > 1 && (has_had_turn_ || group_ != 0)) isa::barrier_sync(first_turn_barrier + group_, 256);
    start_products();
    if (Groups > 1) isa::barrier_arrive(first_turn_barrier + (group_ + 1 == Groups ? 0 : group_ + 1), 256);
    has_had_turn_ = true;
  }

  static PK_DEVICE void sync(int threads) {
    isa::fence_async_proxy();
    WaveMultiplier::sync(threads);
  }

  // Each group of eight lanes points at the rows of one quarter.
  template <class Tile, class F> PK_DEVICE bool store_at_once(Tile& to, int row, int col, F element) const {
    using T = typename Tile::Element;
    const uint32 lane = atom.lane;
    if constexpr (sizeof(T) == 2)
      isa::stmatrix(to.at(row, col, lane % 16, lane / 16 * 8), Vector<T, 8>::of(element).word);
    return sizeof(T) == 2;
  }

  template <class Tile>
  PK_DEVICE void store_transposed(Tile& to, int row, int col, const float (&block)[Atom::elements]) const {
    using T = typename Tile::Element;
    const uint32 lane = atom.lane;
    if constexpr (sizeof(T) != 2) WaveMultiplier::store_transposed(to, row, col, block);
    else
      isa::stmatrix_transposed(to.at(row, col, lane / 16 * 8 + lane % 8, lane & 8),
                               Vector<T, 8>::of([&](int e) { return block[e]; }).word);
  }

  static constexpr int add_width = 4;
  static PK_DEVICE void add(float* to, const float* values) { isa::add_four(to, values); }

 private:
  static constexpr int first_turn_barrier = 2;  // after the block's and the team's

  template <class Acc> static PK_DEVICE void pin(Acc& tile) {
    PK_UNROLL for (int i = 0; i < Acc::row_blocks; ++i)
      PK_UNROLL for (int j = 0; j < Acc::col_blocks; ++j) isa::pin(tile.x[i][j]);
  }

  // Names the operand whose corner is at (row, col) of the tile, where `row` is a multiple of 8.
  template <class Tile> static PK_DEVICE uint64 descriptor(const Tile& tile, int row, int col) {
    constexpr uint32 swizzle = Tile::panel_bytes == 128 ? 1 : Tile::panel_bytes == 64 ? 2 : 3;
    constexpr uint32 next_panel = Tile::rows * Tile::panel_bytes / 16, next_eight_rows = 8 * Tile::panel_bytes / 16;
    const uint32 corner = (isa::shared_address(&tile) & 0x3ffff) / 16 +
                          Tile::offset(0, col) * sizeof(tile.data[0]) / 16 + row * (Tile::panel_bytes / 16);
    return uint64(swizzle << 30 | next_eight_rows) << 32 | (corner + (next_panel << 16));
  }

  template <bool Add, int Begin, int End, class Acc, class A, class B>
  PK_DEVICE void issue(Acc& sum, const A& a, const B& b, Placement place) const {
    using T = typename B::Element;
    using Wgmma = isa::Wgmma<16 * Acc::col_blocks>;
    constexpr auto type = detail::input_type<T>;
    constexpr int depth = Atom::depth<T>;
    static_assert(sizeof(T) == 2 || B::is_transposed, "int8 factors must have K along their rows");
    constexpr int width = 16 * Acc::col_blocks, panel = Plain<decltype(b.stored())>::panel_cols;
    static_assert(B::is_transposed || width % panel == 0 || panel % width == 0,
                  "a wave's columns must be whole panels of the right factor, or lie within one");

    // Zeros cost nothing, and tell the assembler that the registers were free until now. int8's short products in turn
    // would spill with them.
    if constexpr (Add) pin(sum);
    else if constexpr (sizeof(T) > 1) sum = {};
    isa::wgmma_fence();
    repeat<(End - Begin) / depth>([&](auto step) {
      constexpr int k = Begin + decltype(step)::value * depth, add = Add || k > Begin;
      const uint64 right =
          B::is_transposed ? descriptor(b.stored(), place.col, k) : descriptor(b.stored(), k, place.col);
      PK_UNROLL for (int i = 0; i < Acc::row_blocks; ++i) {
        if constexpr (in_registers<A>) {
          Wgmma::template from_registers<type, add, !B::is_transposed>(&sum.x[i][0][0], a.x[i][k / depth].word, right);
        } else {
          static_assert(sizeof(T) == 2 || !A::is_transposed, "int8 factors must have K along their rows");
          const int row = (place.row & ~63) + i * place.row_step;
          const uint64 left = A::is_transposed ? descriptor(a.stored(), k, row) : descriptor(a.stored(), row, k);
          Wgmma::template from_shared<type, add, A::is_transposed, !B::is_transposed>(&sum.x[i][0][0], left, right);
        }
      }
    });
  }

  // The unit truncates its sums, so they go from the small terms up, and are added to the total outside.
  template <bool Add, int Begin, int End, class Acc, class A, class B>
  PK_DEVICE void by_terms(Acc& sum, const A& a, const B& b, Placement place) const {
    const auto right = [&](int t) -> decltype(auto) {
      if constexpr (B::is_transposed) return transposed(b.stored().terms[t][0]);
      else return (b.terms[t][0]);
    };
    repeat<ceil_div(End - Begin, 32)>([&](auto part) {
      constexpr int first = Begin + 32 * decltype(part)::value, end = min(first + 32, End);
      OperandTile<bfloat16, Piece<bfloat16>, Acc::row_blocks, end / 16> left[3];
      PK_UNROLL for (int i = 0; i < Acc::row_blocks; ++i)
        PK_UNROLL for (int k = first; k < end; k += 16) {
          Piece<float> piece;
          if constexpr (in_registers<A>) piece = a.x[i][k / 16];
          else piece = load<Side::left, !A::is_transposed, 16, false>(a.stored(), place.row + i * place.row_step, k);
          PK_UNROLL for (int t = 0; t < 3; ++t) left[t].x[i][k / 16] = piece.plane[t];
        }
      Acc product;
      const auto add = [&](int s, int t) { issue<true, first, end>(product, left[s], right(t), place); };
      issue<false, first, end>(product, left[0], right(1), place);
      if (float_terms > 2) add(0, 2), add(1, 1), add(2, 0);
      add(1, 0), add(0, 0);
      isa::wgmma_commit();
      wait<0>(product);
      PK_UNROLL for (int i = 0; i < Acc::row_blocks; ++i)
        PK_UNROLL for (int j = 0; j < Acc::col_blocks; ++j)
          PK_UNROLL for (int e = 0; e < Atom::elements; ++e)
            sum.x[i][j][e] = Add || first > Begin ? sum.x[i][j][e] + product.x[i][j][e] : product.x[i][j][e];
    });
  }

  int group_;
  bool has_had_turn_ = false;
};

template <int WaveRows, int WaveCols>
using Multiplier = Select<WaveRows % 4 == 0, WarpgroupMultiplier<WaveRows * WaveCols / 4>, WaveMultiplier>;

}  // namespace pk
