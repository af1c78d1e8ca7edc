// The alias lowering: pk::wmma *is* the vendor's wmma library, and tiles are made of its fragments.
// Their layout is opaque, so coordinates are learnt at run time and conversions go through shared memory.
#pragma once

#if defined(PK_PLATFORM_HOST)
#include "host/scrambled_wmma.h"
#endif

#if !defined(PK_PIN)
#define PK_PIN(value)
#endif

namespace pk {

template <class T> constexpr int wmma_k = is_same<T, int8> ? vendor_int8_k : 16;

namespace detail {

struct alignas(32) IndexMatrix {
  float x[256];
  constexpr IndexMatrix() : x() {
    for (int i = 0; i < 256; ++i) x[i] = float(i);
  }
};
PK_GLOBAL_TABLE IndexMatrix indices{};

// Takes float and int accumulators to share one layout. The self-test checks that on the device.
class LearntCoordinates {
  using Fragment = vendor_wmma::fragment<vendor_wmma::accumulator, 16, 16, 16, float>;
  using Bytes = Vector<uint8, Fragment::num_elements>;
  Bytes index_;

 public:
  PK_DEVICE LearntCoordinates() {
    Fragment loaded;
    vendor_wmma::load_matrix_sync(loaded, indices.x, 16, vendor_wmma::mem_row_major);
    index_ = Bytes::of([&](int e) { return uint8(int(loaded.x[e])); });
  }
  PK_DEVICE int row(int e) const { return index_[e] / 16; }
  PK_DEVICE int col(int e) const { return index_[e] % 16; }

  // Addresses are then worked out where they are used, and not kept in registers across a loop.
  PK_DEVICE void forget_coordinates() {
    PK_UNROLL for (int w = 0; w < Bytes::words; ++w) index_.word[w] = opaque(index_.word[w]);
  }
  PK_DEVICE LearntCoordinates anew() const {
    LearntCoordinates copy = *this;
    copy.forget_coordinates();
    return copy;
  }
};

}  // namespace detail

// The row and column of each element x[e] of an accumulator fragment.
template <class Fragment> struct Coordinates : detail::LearntCoordinates {
  PK_DEVICE Coordinates() {}
};

}  // namespace pk

#include "common/spread_operand.h"
#if PK_MULTIPLIES_BFLOAT16
namespace pk {
namespace wmma = vendor_wmma;
}
#else
#include "common/bfloat16_fragments.h"
#endif

namespace pk {

struct Atom : detail::LearntCoordinates {
  static constexpr bool multiplies_deeply = false, multiplies_tf32 = false, loads_floats = false;
  static constexpr bool writes_directly = false, left_lies_as_sums = false, works_in_scratch = true;
  template <class T> static constexpr int most_weave = 1;
  static constexpr int words_ahead = 0;
  static PK_DEVICE void keep_order() {}
  template <class Sums> static PK_DEVICE void settle(Sums&) {}
  template <class F> static PK_DEVICE void in_turn(F multiply) { multiply(); }
  static constexpr bool multiplies_float = !PK_MULTIPLIES_BFLOAT16;
  template <class T> static constexpr bool is_plain = multiplies_float && (is_same<T, float> || is_same<T, bfloat16>);

  template <class T> using Accumulator = wmma::fragment<wmma::accumulator, 16, 16, wmma_k<T>, Sum<T>>;
  template <class T, Side S, bool KMajor>
  using Fragment = wmma::fragment<Select<S == Side::left, wmma::matrix_a, wmma::matrix_b>, 16, 16, wmma_k<T>, T,
                                  Select<(S == Side::left) == KMajor, wmma::row_major, wmma::col_major>>;
  template <class T, Side S> using Operand = Select<is_plain<T>, detail::SpreadOperand<T>, Fragment<T, S, true>>;

  // Any element may be in any row, so each gets a slot of its own.
  static constexpr int elements = Accumulator<half>::num_elements, slots = elements, run = 1;
  template <class T> static constexpr int depth = wmma_k<T>;
  template <class T> static constexpr int wide_depth = depth<T>;
  template <class T> static constexpr bool reads_swizzled = is_same<T, float> || is_plain<T>;  // never fragments
  template <class T> static constexpr int block_grain = 16;
  static constexpr int rows_apart = 0, tile_gap = 0;
  static PK_DEVICE constexpr int slot(int e) { return e; }
  static PK_DEVICE constexpr int first_element(int slot) { return slot; }

  int lane;
  void* scratch;

  PK_DEVICE Atom(int lane, void* scratch) : lane(lane), scratch(scratch) {}

  static constexpr int dealt_slots = 1, dealt_run = 256 / wave_size;
  static constexpr bool deals_pairs = false;
  PK_DEVICE int dealt_row(int) const { return uint32(lane) % 16; }
  PK_DEVICE int dealt_seat() const { return uint32(lane) / 16; }
  template <class F> PK_DEVICE void deal(float (&block)[elements], F value) const {
    float* const staged = static_cast<float*>(scratch);
    PK_UNROLL for (int n = 0; n < dealt_run; ++n)
      staged[dealt_row(0) * 16 + dealt_seat() * dealt_run + n] = value(0, n);
    sync_wave();
    const auto where = anew();
    PK_UNROLL for (int e = 0; e < elements; ++e) block[e] = staged[where.row(e) * 16 + where.col(e)];
    sync_wave();
  }

  template <class Op> PK_DEVICE void reduce_rows(float* rows, Op op) const {
    float* block = spill<float>(rows);
    float total = block[lane % 16 * 16];
    PK_UNROLL for (int c = 1; c < 16; ++c) total = op(total, block[lane % 16 * 16 + c]);
    sync_wave();
    PK_UNROLL for (int e = 0; e < elements; ++e) rows[e] = shuffle(total, row(e));
  }

  template <Side S, bool KMajor, class Tile> PK_DEVICE auto load(const Tile& tile, int line, int k) const {
    using T = typename Tile::Element;
    static_assert(KMajor || !is_same<T, int8>, "int8 factors must have K along their rows");
    if constexpr (is_plain<T>) {
      return Operand<T, S>::gather(
          [&](int i, int j) { return KMajor ? *tile.at(line + i, k + j) : *tile.at(k + j, line + i); });
    } else {
      Fragment<T, S, KMajor> operand;
      wmma::load_matrix_sync(operand, KMajor ? tile.at(line, k) : tile.at(k, line), Tile::panel_cols);
      return operand;
    }
  }

  template <class T, Side S, bool /*Exactly*/ = true>
  PK_DEVICE Operand<T, S> to_operand(const float (&block)[elements]) const {
    Operand<T, S> operand;
    const T* staged = spill<T>(block);
    if constexpr (is_plain<T>) operand = operand.gather([&](int line, int k) { return staged[line * 16 + k]; });
    else wmma::load_matrix_sync(operand, staged, 16);
    sync_wave();
    return operand;
  }

  template <class Total, class A, class B> PK_DEVICE void mma(Total (&sum)[elements], const A& a, const B& b) const {
    Accumulator<Select<is_same<Total, int32>, int8, half>> fragment;
    PK_UNROLL for (int e = 0; e < elements; ++e) fragment.x[e] = sum[e];
    wmma::mma_sync(fragment, a, b, fragment);
    PK_UNROLL for (int e = 0; e < elements; ++e) sum[e] = fragment.x[e];
    PK_PIN(sum[0]);
  }

  template <class T>
  PK_DEVICE void mma(float (&sum)[elements], const detail::SpreadOperand<T>& a,
                     const detail::SpreadOperand<T>& b) const {
    detail::add_spread_product<elements>(sum, a, b, *this);
  }

 private:
  template <class T> PK_DEVICE T* spill(const float* values) const {
    T* block = static_cast<T*>(scratch);
    const auto where = anew();
    PK_UNROLL for (int e = 0; e < elements; ++e) block[where.row(e) * 16 + where.col(e)] = convert<T>(values[e]);
    sync_wave();
    return block;
  }
};

}  // namespace pk
