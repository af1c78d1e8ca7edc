// Talking to the other lanes of a wave. Every lane must take part in a shuffle, which the host back end checks.
#pragma once

namespace pk {

namespace detail {

PK_DEVICE int thread_number() {
  return thread_index(0) + block_size(0) * (thread_index(1) + block_size(1) * thread_index(2));
}
PK_DEVICE int thread_count() { return block_size(0) * block_size(1) * block_size(2); }

#if !defined(PK_CHECKS_SHUFFLES)
struct CallSite {};
PK_DEVICE CallSite here() { return {}; }
PK_DEVICE void expect_whole_wave(CallSite, int = 1) {}
#endif

}  // namespace detail

// This wave's number in its block. A lane may ask by itself.
PK_DEVICE int wave_index() { return uint32(detail::thread_number()) / wave_size; }

// The same value, but the compiler cannot tell: work on it is not hoisted, nor shared with earlier work.
PK_DEVICE uint32 opaque(uint32 value) {
  PK_HIDE(value);
  return value;
}

template <class T> PK_DEVICE T shuffle(T value, int from_lane, detail::CallSite site = detail::here()) {
  detail::expect_whole_wave(site);
  return bit_cast<T>(detail::shuffle(bit_cast<uint32>(value), from_lane));
}

template <class T> PK_DEVICE T shuffle_xor(T value, int lane_mask, detail::CallSite site = detail::here()) {
  detail::expect_whole_wave(site);
  return bit_cast<T>(detail::shuffle_xor(bit_cast<uint32>(value), lane_mask));
}

// The lanes' votes, with lane 0's in the lowest bit.
PK_DEVICE unsigned long long ballot(bool vote, detail::CallSite site = detail::here()) {
  detail::expect_whole_wave(site);
  return detail::ballot(vote);
}

// A value that is the same in all lanes, which the compiler then knows. All must ask.
PK_DEVICE int uniform(int value, detail::CallSite site = detail::here()) {
  detail::expect_whole_wave(site);
  return detail::uniform(value);
}

struct Add {
  template <class T> PK_DEVICE T operator()(T a, T b) const { return a + b; }
};
struct Max {
  template <class T> PK_DEVICE T operator()(T a, T b) const { return max(a, b); }
};
struct Min {
  template <class T> PK_DEVICE T operator()(T a, T b) const { return min(a, b); }
};

// Combines `value` over each aligned group of `lanes` lanes, a power of two. Every lane gets its group's result.
template <class T, class Op>
PK_DEVICE T wave_reduce(T value, Op op, int lanes = wave_size, detail::CallSite site = detail::here()) {
#if defined(PK_HAS_INTEGER_REDUCTIONS)
  if constexpr (is_same<T, uint32> && is_same<Op, Max>)
    if (lanes == wave_size) return detail::wave_maximum(value);
  if constexpr (is_same<T, int> && is_same<Op, Add>)
    if (lanes == wave_size) return detail::wave_sum(value);
#endif
  PK_UNROLL for (int mask = 1; mask < wave_size; mask *= 2) {
    if (mask >= lanes) continue;
    detail::expect_whole_wave(site, 2 * mask);
    value = op(value, bit_cast<T>(detail::shuffle_xor(bit_cast<uint32>(value), mask)));
  }
  return value;
}

// Provisional. The sum of this lane's `value` and those of the lanes before it. Every lane must call.
template <class T> PK_DEVICE T wave_scan(T value, detail::CallSite site = detail::here()) {
  const int lane = lane_index();
  PK_UNROLL for (int step = 1; step < wave_size; step *= 2) {
    const T earlier = shuffle(value, max(lane - step, 0), site);
    if (lane >= step) value += earlier;
  }
  return value;
}

}  // namespace pk
