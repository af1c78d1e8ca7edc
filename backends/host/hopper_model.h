// The instructions of nvidia/ptx_hopper.h. A product runs only when it is waited for.
#pragma once
#include "host/tma_model.h"

namespace pk::isa {

struct QueuedProduct {
  void (*run)(QueuedProduct* const* lanes, int position);  // null for the end of a group
  void* d;
  const uint32* a_registers;
  uint64 a, b;
};

inline QueuedProduct* product_queue() { return reinterpret_cast<QueuedProduct*>(host::lane().product_queue); }

inline void enqueue(const QueuedProduct& product) {
  int& count = host::lane().products_queued;
  host::require(count < int(sizeof(host::Lane::product_queue) / sizeof(product)), "too many products without a wait");
  product_queue()[count++] = product;
}

// Element k of a line (a row of A, a column of B) of the matrix that a descriptor names.
template <Input Type, bool Transposed> auto described(const uint8* shared, uint64 descriptor, uint32 line, uint32 k) {
  const uint32 start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16;
  const uint32 stride = (descriptor >> 32 & 0x3fff) * 16, log2_row = 8 - (descriptor >> 62), row_bytes = 1 << log2_row;
  const uint32 row = Transposed ? k : line, byte = (Transposed ? line : k) * host::bytes_of<Type>;
  const uint32 offset =
      row / 8 * stride + row % 8 * row_bytes + (byte >> log2_row) * leading + (byte & (row_bytes - 1));
  return host::element<Type>(shared + swizzled(start + offset, row_bytes));
}

template <int N> struct Wgmma {
  template <Input Type, int Add, int TransposeA, int TransposeB, class Total>
  static void from_shared(Total* d, uint64 a, uint64 b) {
    enqueue({run<Type, Add, TransposeA, TransposeB>, d, nullptr, a, b});
  }

  template <Input Type, int Add, int TransposeB, class Total>
  static void from_registers(Total* d, const uint32* a, uint64 b) {
    enqueue({run<Type, Add, false, TransposeB>, d, a, 0, b});
  }

 private:
  template <Input Type, bool Add, bool TransposeA, bool TransposeB>
  static void run(QueuedProduct* const* lanes, int n) {
    using T = host::Total<Type>;
    constexpr int depth = 32 / host::bytes_of<Type>;
    const QueuedProduct& first = lanes[0][n];
    const uint8* shared = host::lane().shared;
    const int first_row = host::lane().number / 32 % 4 * 16;
    host::Product<T, 16, N, depth> product;
    for (int l = 0; l < 32; ++l) {
      host::require(lanes[l][n].a == first.a && lanes[l][n].b == first.b, "lanes gave wgmma different descriptors");
      if (first.a_registers) read_left_factor<Type>(product.a, l, lanes[l][n].a_registers);
      for (int e = 0; e < N / 2; ++e) sum_of(product.d, l, e) = Add ? static_cast<T*>(lanes[l][n].d)[e] : 0;
    }
    for (int k = 0; k < depth; ++k) {
      for (int i = 0; i < 16 && !first.a_registers; ++i)
        product.a[i][k] = described<Type, TransposeA>(shared, first.a, first_row + i, k);
      for (int j = 0; j < N; ++j) product.b[k][j] = described<Type, TransposeB>(shared, first.b, j, k);
    }
    product.multiply();
    for (int l = 0; l < 32; ++l)
      for (int e = 0; e < N / 2; ++e) static_cast<T*>(lanes[l][n].d)[e] = sum_of(product.d, l, e);
  }
};

// How much of the queue lies before its newest `pending` groups.
inline int products_due(int pending) {
  int end = host::lane().products_queued;
  while (end > 0 && (product_queue()[end - 1].run || pending-- > 0)) --end;
  return end;
}

template <int Pending> void run_due_products(QueuedProduct* const* lanes) {
  host::require_whole_wave(lanes);
  for (int n = 0, due = products_due(Pending); n < due; ++n)
    if (lanes[0][n].run) lanes[0][n].run(lanes, n);
}

inline void wgmma_fence() {}
inline void wgmma_commit() { enqueue({}); }
template <int Pending> void wgmma_wait() {
  host::meet<run_due_products<Pending>>(*product_queue());
  const int due = products_due(Pending), left = host::lane().products_queued -= due;
  __builtin_memmove(product_queue(), product_queue() + due, left * sizeof(QueuedProduct));
}

struct StoreMatrix {
  const uint32* registers;
  uint8* row;

  static void step(StoreMatrix* const* lanes) {
    host::require_whole_wave(lanes);
    for (int l = 0; l < 32; ++l)
      for (int m = 0; m < 4; ++m) PK_MEMCPY(lanes[8 * m + l / 4]->row + l % 4 * 4, lanes[l]->registers + m, 4);
  }

  static void step_transposed(StoreMatrix* const* lanes) {
    host::require_whole_wave(lanes);
    for (int l = 0; l < 32; ++l)
      for (int half = 0; half < 8; ++half)
        PK_MEMCPY(lanes[half / 2 * 8 + l % 4 * 2 + half % 2]->row + l / 4 * 2,
                  reinterpret_cast<const uint8*>(lanes[l]->registers) + 2 * half, 2);
  }
};

inline void stmatrix(void* row, const uint32 (&r)[4]) {
  detail::expect_aligned(row, 16);
  StoreMatrix mine{r, static_cast<uint8*>(row)};
  host::meet<StoreMatrix::step>(mine);
}

inline void stmatrix_transposed(void* row, const uint32 (&r)[4]) {
  detail::expect_aligned(row, 16);
  StoreMatrix mine{r, static_cast<uint8*>(row)};
  host::meet<StoreMatrix::step_transposed>(mine);
}

template <class T> void pin(T&) {}
template <int Count> void give_up_registers() { static_assert(Count >= 24 && Count <= 256 && Count % 8 == 0); }
template <int Count> void take_registers() { give_up_registers<Count>(); }

inline void add_four(float* to, const float* x) {
  detail::expect_aligned(to, 16);
  for (int i = 0; i < 4; ++i) atomic_add(to + i, x[i]);
}

}  // namespace pk::isa
