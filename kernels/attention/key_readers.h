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
      : args_(args), job_(job), scales_(scales), block_(block), buffer_(buffer), ring_(ring) {
    fetch_scale();
  }

  PK_DEVICE Handle reader() { return {*this}; }

 private:
  static PK_DEVICE pk::uint32 row() { return pk::uint32(pk::thread_index()) % Buffer::rows; }
  static PK_DEVICE int col(int n) {
    return (n * sharers + pk::uint32(pk::thread_index()) / Buffer::rows % sharers) * Bytes::size;
  }

  // It is loaded a step ahead. An unused key's is not read.
  PK_DEVICE void fetch_scale() {
    if (!scales_.data || step_ >= job_.tiles.count) return;
    const int key = job_.first_key(job_.tile(args_, step_++)) + row();
    const pk::Corner<4> at = job_.place_of_key(args_, pk::min(key, job_.key_end - 1));
    next_scale_ = *scales_.at(at.index[0], at.index[1], at.index[2]);
  }

  PK_DEVICE void widen_next() {
    // With 15 bits, which is more than T has, a scale leaves WeightRun::roughly() nothing to round.
    constexpr bool is_rough = sizeof(T) == 2 && !C::is_fp8;
    const float scale = pk::bit_cast<float>(pk::bit_cast<pk::uint32>(next_scale_) & (is_rough ? ~0x1ffu : ~0u));
    fetch_scale();
    ring_.acquire();
    block_.sync();  // every wave is done with the buffer
    Bytes loaded[count];  // all first, since no load could move up past a store
    PK_UNROLL for (int n = 0; n < count; ++n)
      loaded[n] = pk::load_vector<Bytes::size>(ring_.tile().at(row(), pk::min(col(n), Buffer::cols - Bytes::size)));
    PK_UNROLL for (int n = 0; n < count; ++n) {
      if (col(n) >= Buffer::cols) continue;
      const pk::WeightRun run{loaded[n], scale, 0.0f};
      PK_UNROLL for (int part = 0; part < Bytes::size; part += pk::vector_size<T>) {
        const auto floats = pk::Vector<T, pk::vector_size<T>>::of([&](int e) {
          const int i = part + e;
          if (C::is_fp8) return pk::float8::scaled(loaded[n].word[i / 4], i % 4, scale);
          return is_rough ? run.roughly<0>(i) : run[i];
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
  int step_ = 0;
  float next_scale_ = 1.0f;
};

// The same for floats, which go into a pk::SplitTile.
template <class Team, class Buffer, class Reader> struct Splitter {
  using Ring = pk::Ring<Buffer, 1>;
  const Team& team;
  Buffer& buffer;
  Reader ring;

  // Keys and values take turns, so one's barrier shows that every wave is done with the other's buffer.
  PK_DEVICE void acquire() const {
    ring.acquire();
    team.split(buffer, ring.tile());
    ring.release();
    team.sync();
  }
  PK_DEVICE const Buffer& tile() const { return buffer; }
  PK_DEVICE void release() const {}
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

}  // namespace attention
