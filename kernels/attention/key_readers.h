// What stands in for a ring's reader in the forward pass, where a cache is not multiplied as it lies.
//
// Config: is_fp8, if 8-bit keys and values are not int8.
#pragma once
#include "attention/forward_job.h"
#include "lib/float8.h"
#include "lib/weights.h"

namespace attention {

// Turns each 8-bit tile of a ring into floats, in a buffer, and hands the tile back at once.
// A thread keeps to one row, so it needs one scale.
template <class C, class Block, class Buffer, class Reader> class Widener {
  using T = typename Buffer::Element;
  using Bytes = pk::Vector<pk::int8, 16>;
  static constexpr int sharers = Block::threads / Buffer::rows;
  static constexpr int count = pk::ceil_div(Buffer::cols / Bytes::size, sharers);
  static constexpr int scales_at_once = 4;
  static_assert(Block::threads % Buffer::rows == 0, "each row has as many threads");

 public:
  struct Handle {
    using Ring = pk::Ring<Buffer, Reader::Ring::stages>;
    Widener& widener;

    PK_DEVICE void acquire() const { widener.widen_next(); }
    PK_DEVICE const Buffer& tile() const { return widener.buffer_; }
    PK_DEVICE void release() const {}
  };

  PK_DEVICE Widener(const ForwardArgs<C>& args, const ForwardJob<C>& job, const pk::Tensor<const float, 3>& scales,
                    const Block& block, Buffer& buffer, Reader ring)
      : args_(args), job_(job), scales_(scales), block_(block), buffer_(buffer), ring_(ring) {}

  PK_DEVICE Handle reader() { return {*this}; }

 private:
  static PK_DEVICE pk::uint32 row() { return pk::uint32(pk::thread_index()) % Buffer::rows; }
  static PK_DEVICE int col(int n) {
    return (n * sharers + pk::uint32(pk::thread_index()) / Buffer::rows % sharers) * Bytes::size;
  }

  // Several steps' come at once, so that they share one wait. An unused key's is not read.
  PK_DEVICE float next_scale() {
    if (step_ % scales_at_once == 0)
      PK_UNROLL for (int n = 0; n < scales_at_once; ++n) {
        const int key = job_.first_key(job_.tile(args_, pk::min<int>(step_ + n, job_.tiles.count - 1))) + row();
        const pk::Corner<4> at = job_.place_of_key(args_, pk::min(key, job_.key_end - 1));
        ahead_[n] = scales_.data ? *scales_.at(at.index[0], at.index[1], at.index[2]) : 1.0f;
      }
    const float scale = ahead_[0];
    PK_UNROLL for (int n = 1; n < scales_at_once; ++n) ahead_[n - 1] = ahead_[n];
    return ++step_, scale;
  }

  PK_DEVICE void widen_next() {
    // With 15 bits, which is more than T has, a scale leaves WeightRun::roughly() nothing to round.
    constexpr bool is_rough = sizeof(T) == 2 && !C::is_fp8;
    const float scale = pk::bit_cast<float>(pk::bit_cast<pk::uint32>(next_scale()) & (is_rough ? ~0x1ffu : ~0u));
    ring_.acquire();
    block_.sync();  // every wave is done with the buffer
    Bytes loaded[count];  // all first, since no load could move up past a store
    PK_UNROLL for (int n = 0; n < count; ++n)
      loaded[n] = pk::load_vector<Bytes::size>(ring_.tile().at(row(), pk::min(col(n), Buffer::cols - Bytes::size)));
    PK_UNROLL for (int n = 0; n < count; ++n) {
      if (col(n) >= Buffer::cols) continue;
      const Bytes& bytes = loaded[n];
      const pk::WeightRun run{bytes, scale, 0.0f};
      const float fp8_scale = pk::float8::has_nan(bytes) ? pk::not_a_number() : 256.0f * scale;
      PK_UNROLL for (int part = 0; part < Bytes::size; part += pk::vector_size<T>) {
        const auto floats = pk::Vector<T, pk::vector_size<T>>::of([&](int e) {
          const int i = part + e;
          return C::is_fp8 ? pk::float8::over_256(bytes.word[i / 4], i % 4) * fp8_scale
                           : is_rough ? run.roughly<0>(i) : run[i];
        });
        pk::store_vector(buffer_.at(row(), col(n) + part), floats);
      }
    }
    ring_.release();
    block_.sync();
  }

  const ForwardArgs<C>& args_;
  const ForwardJob<C>& job_;
  const pk::Tensor<const float, 3>& scales_;
  const Block& block_;
  Buffer& buffer_;
  Reader ring_;
  pk::uint32 step_ = 0;
  float ahead_[scales_at_once] = {};
};

// In a latent cache the values are the keys' first columns. So one tile is acquired as keys and released as values.
template <class Reader> struct KeptKeys {
  using Ring = typename Reader::Ring;
  Reader keys;

  PK_DEVICE void acquire() const { keys.acquire(); }
  PK_DEVICE decltype(auto) tile() const { return keys.tile(); }
  PK_DEVICE void release() const {}
};

template <int Width, class Reader> struct ValuesInKeys {
  using Ring = pk::Ring<typename Reader::Ring::Tile, 1>;  // only the newest tile is there to read
  Reader keys;
  int slice;

  PK_DEVICE void acquire() const {}
  PK_DEVICE decltype(auto) tile() const { return pk::slice<Width>(keys.tile(), slice); }
  PK_DEVICE void release() const { keys.release(); }
};

// A block of several teams, which take the same rows, and each a slice of the values. If they can, they share
// one scratch.
template <int Waves, int Sides> struct SideBySide : pk::Team<Waves * Sides> {
  using Whole = pk::Team<Waves * Sides>;
  using Side = pk::Team<Waves>;
  using Scratch = typename pk::Select<Side::works_in_scratch, Whole, Side>::Scratch;
  Side team;
  const int side;

  PK_DEVICE explicit SideBySide(Scratch& scratch)
      : Whole(reinterpret_cast<typename Whole::Scratch&>(scratch)),
        team(Side::works_in_scratch ? this->template subteam<Side>()
                                    : Side(reinterpret_cast<typename Side::Scratch&>(scratch))),
        side(pk::uniform(pk::thread_index() / pk::wave_size) / Waves) {}

  // For writes.
  template <class F> PK_DEVICE void one_side_at_a_time(F f) const {
    PK_ROLLED for (int turn = 0; turn < Sides; ++turn) {
      if (turn == side) f();
      this->sync();
    }
  }
};

}  // namespace attention
