// Products in plain arithmetic into an accumulator of any layout, for types that a wmma library lacks.
#pragma once

namespace pk::detail {

// 16 lines of 16 elements. Lanes l, l + 16, ... each hold the next run of line l.
template <class T> struct SpreadOperand {
  using element_type = T;
  static constexpr int num_elements = 256 / wave_size;
  T x[num_elements];

  // The operand made of element(line, k).
  template <class F> static PK_DEVICE SpreadOperand gather(F element) {
    const int lane = opaque(lane_index()) % wave_size;  // addresses kept from block to block would spill
    SpreadOperand operand;
    PK_UNROLL for (int e = 0; e < num_elements; ++e) operand.x[e] = element(lane % 16, lane / 16 * num_elements + e);
    return operand;
  }
};

// sum[e] += a's line where.row(e) . b's line where.col(e)
template <int Elements, class T, class Where>
PK_DEVICE void add_spread_product(float* sum, const SpreadOperand<T>& a, const SpreadOperand<T>& b,
                                  const Where& where) {
  using Run = Vector<T, SpreadOperand<T>::num_elements>;
  using Word = Vector<T, Run::per_word>;
  Run left = Run::of([&](int e) { return a.x[e]; }), right = Run::of([&](int e) { return b.x[e]; });
  // Floats join a large total once, or it would be rounded for each of them.
  float block[Elements] = {}, *const to = is_same<T, float> ? block : sum;
  // In order along K, as neighbours often cancel. A rolled loop cannot index registers, so the words go round to it.
  PK_ROLLED for (int holder = 0; holder < wave_size; holder += 16)
    PK_ROLLED for (int w = 0; w < Run::words; ++w) {
      const uint32 a_word = left.word[0], b_word = right.word[0];
      PK_UNROLL for (int e = 0; e < Elements; ++e) {
        const Word x{{shuffle(a_word, holder + where.row(e))}}, y{{shuffle(b_word, holder + where.col(e))}};
        PK_UNROLL for (int i = 0; i < Word::size; ++i) to[e] = fma(x.as_float(i), y.as_float(i), to[e]);
      }
      PK_UNROLL for (int i = 1; i < Run::words; ++i) left.word[i - 1] = left.word[i], right.word[i - 1] = right.word[i];
      left.word[Run::words - 1] = a_word, right.word[Run::words - 1] = b_word;
    }
  if constexpr (is_same<T, float>) PK_UNROLL for (int e = 0; e < Elements; ++e) sum[e] += block[e];
}

}  // namespace pk::detail
