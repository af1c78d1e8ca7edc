// Rotary position embedding, as rope.cpp and cache_append.cpp share it. The kernel defines INTERLEAVED.
#pragma once

// Two runs of Width features of one head, which between them hold Width pairs, or else lie past those that rotate.
template <int Width> struct Runs {
  bool rotates;
  pk::uint32 first, second;

  // From pair number `pair` on, where the head has `pairs` of them.
  PK_DEVICE Runs(pk::uint32 pair, pk::uint32 pairs) : rotates(pair < pairs) {
    const bool in_halves = rotates && !INTERLEAVED;
    first = in_halves ? pair : 2 * pair, second = in_halves ? pair + pairs : first + Width;
  }

  // Turns the pair number i among the values of both runs.
  static PK_DEVICE void rotate(float (&values)[2 * Width], int i, float cos, float sin) {
    float &a = values[INTERLEAVED ? 2 * i : i], &b = values[INTERLEAVED ? 2 * i + 1 : Width + i];
    const float turned = pk::fma(a, cos, -b * sin);
    b = pk::fma(b, cos, a * sin), a = turned;
  }
};
