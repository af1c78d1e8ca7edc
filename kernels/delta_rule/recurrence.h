// The gated delta rule a token at a time, for decoding. The state is read once and written once.
//
// A block keeps some columns of one head's state in registers. The new state's product with q follows from the old
// state's products with q and k, so a token takes a single exchange between the threads.
//
// Config: Element; key_size, which D is padded to; cols, of the state, in a block; width, of the states' accesses: 4,
// or 1 if their rows allow no vectors; resident; and that of gates.h.
#pragma once
#include "delta_rule/gates.h"
#include "lib/short_run.h"

namespace delta_rule {

template <class C> struct Recurrence {
  using Element = typename C::Element;
  static constexpr int threads = 128, resident = C::resident, waves = threads / pk::wave_size;
  // Threads take runs of a row in turn, so that each access fills a cache line.
  static constexpr int together = 4, across = 8, down = threads / across;
  static constexpr int rows = C::key_size / down, cols = C::cols / across;  // in a thread

  struct Args {
    PK_FIELDS(
      pk::Tensor<const Element, 4> q, k, v;    // [B, heads, T, size], with contiguous rows
      GateArgs<C> gates;
      pk::Tensor<const float, 4> first_state;  // [sequences, H, D, Dv]; none for zeros
      pk::Tensor<float, 4> last_state;         // none if it is not wanted
      pk::Tensor<Element, 4> out;
      Sequences<C> sequences;
    )
    static constexpr bool pk_starts_early = true;
  };

  // Sums over D: S^T k and S^T q in a thread's columns, and then the last three.
  enum { with_key = 0, with_query = cols, key_squares = 2 * cols, query_squares, query_by_key, count };

  struct Shared {
    alignas(16) float sums[2][waves][across][pk::ceil_div(+count, 4) * 4];
  };

  // A thread's first row and column. They are worked out anew each time, as addresses kept from them would spill.
  static PK_DEVICE int my_row() { return pk::opaque(pk::thread_index()) / across; }
  static PK_DEVICE int my_col() { return pk::opaque(pk::thread_index()) % across * together; }
  static PK_DEVICE constexpr int col_of(int e) { return e / together * across * together + e % together; }

  static PK_DEVICE void add_up(float (&sums)[count], Shared& shared, int token) {
    auto& buffer = shared.sums[token % 2];
    const pk::uint32 thread = pk::thread_index(), seat = thread % across;
    PK_UNROLL for (int mask = across; mask < pk::wave_size; mask *= 2)
      PK_UNROLL for (float& sum : sums) sum += pk::shuffle_xor(sum, mask);
    if (thread % pk::wave_size < across)
      PK_UNROLL for (int n = 0; n < count; ++n) buffer[thread / pk::wave_size][seat][n] = sums[n];
    pk::sync_block();
    PK_UNROLL for (int n = 0; n < count; ++n) sums[n] = buffer[0][seat][n];
    PK_ROLLED for (int wave = 1; wave < waves; ++wave)
      PK_UNROLL for (int n = 0; n < count; ++n) sums[n] += buffer[wave][seat][n];
  }

  // Calls f(address, the thread's row, its column) on its share of a state that starts at its first element.
  template <class T, class F> static PK_DEVICE void for_each_access(pk::View<T> mine, F f) {
    PK_UNROLL for (int n = 0; n < rows; ++n, mine.skip_rows(down))
      PK_UNROLL for (int e = 0; e < cols; e += C::width)
        if (mine.rows > 0 && col_of(e) < mine.cols) f(mine.at(0, col_of(e)), n, e);
  }

  // Elements first + step(0), ... of a row. They are converted later, so that no load waits for the one before.
  template <int N, class F>
  static PK_DEVICE void load(Element (&to)[N], const Element* row, int size, int first, F step) {
    PK_UNROLL for (int n = 0; n < N; ++n) to[n] = step(n) < size - first ? (row + first)[step(n)] : Element(0.0f);
  }

  static PK_DEVICE void advance(const Args& args, Shared& shared, const Span& span, int head, int first_col,
                                float (&s)[rows][cols]) {
    const int key_head = head / (pk::uint32(args.v.size[1]) / pk::uint32(args.k.size[1]));
    const int key_size = args.k.size[3], value_size = args.v.size[3];
    PK_ROLLED for (int token = 0; token < span.rows; ++token) {
      const int at = span.first_row + token, row = my_row(), col = first_col + my_col();
      Element q[rows], k[rows], v[cols];
      load(q, args.q.at(span.batch, key_head, at), key_size, row, [](int n) { return n * down; });
      load(k, args.k.at(span.batch, key_head, at), key_size, row, [](int n) { return n * down; });
      load(v, args.v.at(span.batch, head, at), value_size, col, [](int e) { return col_of(e); });
      const auto beta = *args.gates.beta.at(span.batch, head, at);
      const float decay = args.gates.g.data ? pk::exp(float(*args.gates.g.at(span.batch, head, at))) : 1.0f;

      float sums[count] = {};
      PK_UNROLL for (int n = 0; n < rows; ++n) {
        const float query = q[n], key = k[n];
        sums[key_squares] += key * key, sums[query_squares] += query * query, sums[query_by_key] += query * key;
        PK_UNROLL for (int e = 0; e < cols; ++e)
          s[n][e] *= decay, sums[with_key + e] += s[n][e] * key, sums[with_query + e] += s[n][e] * query;
      }
      add_up(sums, shared, token);

      const float key = args.gates.normalizes ? norm_factor(sums[key_squares]) : 1.0f;
      const float query = args.gates.scale * (args.gates.normalizes ? norm_factor(sums[query_squares]) : 1.0f);
      Element* out = args.out.at(span.batch, head, at) + col;
      PK_UNROLL for (int e = 0; e < cols; ++e) {
        const float written = key * float(beta) * (float(v[e]) - key * sums[with_key + e]);
        PK_UNROLL for (int n = 0; n < rows; ++n) s[n][e] += float(k[n]) * written;
        if (row == 0 && col_of(e) < value_size - col)
          out[col_of(e)] = pk::convert<Element>(query * (sums[with_query + e] + sums[query_by_key] * written));
      }
    }
  }

  static PK_DEVICE void run(const Args& args, Shared& shared) {
    const pk::uint32 number = pk::block_index(), heads = args.v.size[1];
    const pk::uint32 slices = pk::ceil_div(int(args.v.size[3]), +C::cols);
    const int head = number / slices % heads, first_col = number % slices * C::cols;
    pk::await_earlier_kernels();
    const Span span = args.sequences.part(number / slices / heads);
    if (span.is_outside()) return write_zeros(span.rows_of(args.out, head).from(0, first_col), C::cols, threads);

    float s[rows][cols] = {};
    const auto mine = [&](const auto& state) {
      return state.matrix(span.sequence, head).from(my_row(), first_col + my_col());
    };
    for_each_access(mine(args.first_state), [&](auto* from, int n, int e) { pk::load_run<C::width>(s[n] + e, from); });
    advance(args, shared, span, head, first_col, s);
    for_each_access(mine(args.last_state), [&](auto* to, int n, int e) { pk::store_run<C::width>(to, s[n] + e); });
  }
};

}  // namespace delta_rule
