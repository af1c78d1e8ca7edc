// Rotary position embedding, as rope.h and cache_append.h share it.
#pragma once

namespace attention {

// Two runs of Width features of one head, which between them hold Width pairs, or else lie past those that rotate.
template <int Width, bool Interleaved> struct RotaryRuns {
  bool rotates;
  pk::uint32 first, second;

  // From pair number `pair` on, where the head has `pairs` of them.
  PK_DEVICE RotaryRuns(pk::uint32 pair, pk::uint32 pairs) : rotates(pair < pairs) {
    const bool in_halves = rotates && !Interleaved;
    first = in_halves ? pair : 2 * pair, second = in_halves ? pair + pairs : first + Width;
  }

  // Turns the pair number i among the values of both runs.
  static PK_DEVICE void rotate(float (&values)[2 * Width], int i, float cos, float sin) {
    float &a = values[Interleaved ? 2 * i : i], &b = values[Interleaved ? 2 * i + 1 : Width + i];
    const float turned = pk::fma(a, cos, -b * sin);
    b = pk::fma(b, cos, a * sin), a = turned;
  }
};

}  // namespace attention
