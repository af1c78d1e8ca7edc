// Tile products in which each wave multiplies its own blocks, and is done on return.
#pragma once

namespace pk {

class WaveMultiplier {
  // A float is exactly the sum of three bfloat16s, so every matrix unit can give fp32-grade products.
  template <Side S> struct Terms { Atom::Operand<bfloat16, S> plane[3]; };
  template <Side S> struct Planes : Terms<S> {
    uint32 tf32[Atom::elements];  // in their place
  };
  template <class T> static constexpr bool splits = is_same<T, float> && !Atom::multiplies_float;

 public:
  static constexpr bool asynchronous = false;

  Atom atom;
  int float_terms = 3;  // two keep 16 bits, where TF32 keeps 11; so that stands in for them, if the atom has it

  PK_DEVICE WaveMultiplier(const Atom& atom, int /*wave*/) : atom(atom) {}

  // Stores a 16 x 16 block of element(0) ..., if one instruction can.
  template <class Tile, class F> PK_DEVICE bool store_at_once(Tile&, int, int, F) const { return false; }

  // Stores the block at (row, col) of a factor into the tile that holds its transpose.
  template <class Tile>
  PK_DEVICE void store_turned(Tile& to, int row, int col, const float (&block)[Atom::elements]) const {
    using T = typename Tile::Element;
    const auto rounded = atom_for<T>().template rounded_quickly<T>(block);
    PK_UNROLL for (int e = 0; e < Atom::elements; ++e) {
      T* address = to.at(col, row, atom.col(e), atom.row(e));
      detail::note_access(address, sizeof(T), true), *address = rounded[e];
    }
  }

  // Stores a block's transpose, with its corner at (row, col).
  template <class Tile>
  PK_DEVICE void store_transposed(Tile& to, int row, int col, const float (&block)[Atom::elements]) const {
    PK_UNROLL for (int e = 0; e < Atom::elements; ++e)
      *to.at(row, col, atom.col(e), atom.row(e)) = convert<typename Tile::Element>(block[e]);
  }

  template <class T, Side S> PK_DEVICE auto to_piece(const float (&block)[Atom::elements]) const {
    static_assert(!is_same<T, int8>, "int8 factors come from shared tiles");
    if constexpr (splits<T>) {
      Planes<S> planes;
      // The matrix unit cuts a float short. This adds half of TF32's last place on average, and keeps a NaN.
      PK_UNROLL for (int e = 0; e < Atom::elements; ++e) planes.tf32[e] = bit_cast<uint32>(block[e] * 1.00035f);
      float rest[Atom::elements];
      PK_UNROLL for (int e = 0; e < Atom::elements; ++e) rest[e] = block[e];
      PK_UNROLL for (int p = 0; p < 3; ++p) {
        planes.plane[p] = atom.to_operand<bfloat16, S>(rest);
        detail::take_term(rest);
      }
      return planes;
    } else {
      return atom.to_operand<T, S, false>(block);
    }
  }

  template <class T>
  using Piece = Select<splits<T>, Planes<Side::left>, Atom::Operand<Select<splits<T>, bfloat16, T>, Side::left>>;

  template <bool Add, int Begin, int End, class Acc, class A, class B>
  PK_DEVICE void start(Acc& sum, const A& a, const B& b, Placement place) const {
    if constexpr (splits<typename B::Element> && !Add && End - Begin > 256) {  // in one run, roundings would add up
      constexpr int middle = Begin + (End - Begin) / 32 * 16;
      Acc rest;
      start<false, Begin, middle>(sum, a, b, place), start<false, middle, End>(rest, a, b, place);
      PK_UNROLL for (int i = 0; i < Acc::row_blocks; ++i)
        PK_UNROLL for (int j = 0; j < Acc::col_blocks; ++j)
          PK_UNROLL for (int e = 0; e < Atom::elements; ++e) sum.x[i][j][e] += rest.x[i][j][e];
    } else {
      in_one_run<Add, Begin, End>(sum, a, b, place);
    }
  }

  template <bool Add, int Begin, int End, class Acc, class A, class B>
  PK_DEVICE void in_one_run(Acc& sum, const A& a, const B& b, Placement place) const {
    using T = typename B::Element;
    constexpr bool is_deep = !splits<T> && (Begin | End) % Atom::wide_depth<T> == 0;
    constexpr bool is_wide = is_deep && has_vectors_along_k<A, false>() && has_vectors_along_k<B, true>();
    constexpr int depth = is_wide ? Atom::wide_depth<T> : Atom::depth<T>;
    constexpr int count = is_deep && !is_wide && Atom::multiplies_deeply ? 2 : 1;
    constexpr bool in_any_order = Atom::loads_floats && is_shared_along_k<A, false>() && is_shared_along_k<B, true>();
    static_assert(is_wide || !is_held<A>, "a ring with no stages needs a transposed right factor");
    constexpr int steps = (End - Begin) / (count * depth), groups = Acc::col_blocks / Acc::weave;
    const auto joined = [&](int step, auto operand_at) {
      const int k = Begin + step * count * depth;
      if constexpr (count == 1) return operand_at(k);
      else return join(operand_at(k), operand_at(k + depth));
    };
    const auto left_at = [&](int step, int i) {
      return joined(step, [&](int k) {
        if constexpr (in_registers<A>) return a.x[i][k / depth];
        else
          return load<Side::left, !A::is_transposed, depth, in_any_order>(a.stored(), place.row + i * place.row_step, k);
      });
    };
    const auto right_at = [&](int step, int group) {
      const int col = place.col + 16 * Acc::weave * group;
      return joined(step, [&](int k) {
        if constexpr (Acc::weave > 1) return atom_for<T>().template load_woven<Acc::weave>(b, col, k);
        else return load<Side::right, B::is_transposed, depth, in_any_order>(b.stored(), col, k);
      });
    };
    using Left = decltype(left_at(0, 0));
    using Right = decltype(right_at(0, 0));
    const auto multiply = [&](const Left (&left)[Acc::row_blocks], const Right& right, int group) {
      PK_UNROLL for (int w = 0; w < Acc::weave; ++w)
        PK_UNROLL for (int i = 0; i < Acc::row_blocks; ++i) {
          if constexpr (Acc::weave > 1) mma(sum.x[i][group * Acc::weave + w], left[i], right[w]);
          else mma(sum.x[i][group], left[i], right);
        }
    };

    if constexpr (!Add) sum = {};
    constexpr int ahead = splits<T> ? 0 : min<int>(Atom::words_ahead * 4 / sizeof(Right), steps * groups);
    if constexpr (ahead == 0) {
      PK_UNROLL for (int step = 0; step < steps; ++step) {
        Left left[Acc::row_blocks];
        PK_UNROLL for (int i = 0; i < Acc::row_blocks; ++i) left[i] = left_at(step, i);
        PK_UNROLL for (int group = 0; group < groups; ++group) multiply(left, right_at(step, group), group);
      }
    } else {
      // A factor that has just been computed is left to the scheduler, which puts its arithmetic between the products.
      constexpr bool is_ordered = !in_registers<A> || is_held<A>;
      Left left[steps][Acc::row_blocks];
      Right right[steps * groups];
      PK_UNROLL for (int n = -ahead; n < steps * groups; ++n) {
        if (const int next = n + ahead; next < steps * groups) {
          PK_UNROLL for (int i = 0; i < Acc::row_blocks; ++i)
            if (next % groups == 0) left[next / groups][i] = left_at(next / groups, i);
          right[next] = right_at(next / groups, next % groups);
        }
        if (n < 0) continue;
        if (is_ordered) Atom::keep_order();
        if constexpr (depth > Atom::depth<T>) {
          atom_for<T>().keep_whole(right[n]);
          PK_UNROLL for (Left& operand : left[n / groups])
            if (!in_registers<A> && n % groups == 0) atom_for<T>().keep_whole(operand);
        }
        multiply(left[n / groups], right[n], n % groups);
        if (is_ordered) Atom::keep_order();
      }
    }
  }

  // Loads a wave's rows of a tile that lies in global memory.
  template <class Held, class Tile> PK_DEVICE void hold(Held& held, const Tile& tile, Placement place) const {
    using T = typename Tile::Element;
    PK_UNROLL for (int i = 0; i < Held::row_blocks; ++i)
      PK_UNROLL for (int k = 0; k < Held::cols; k += Held::depth) {
        const int row = place.row + i * place.row_step;
        auto& piece = held.x[i][k / Held::depth];
        if constexpr (Held::depth > Atom::depth<T>) piece = atom_for<T>().load_wide(tile, row, k);
        else piece = atom_for<T>().template load_in_runs<Side::left>(tile, row, k);
      }
    // They are waited for here. In a loop, each wait for them would hold up that step's loads as well.
    PK_UNROLL for (auto& row : held.x)
      PK_UNROLL for (auto& piece : row)
        PK_UNROLL for (uint32& word : piece.word) word = opaque(word);
  }

  template <int Pending, class... Acc> PK_DEVICE void wait(Acc&...) const {}
  template <class F> PK_DEVICE void in_turn(F start_products) const { Atom::in_turn(start_products); }
  static PK_DEVICE void sync(int threads) { detail::sync_first_threads(threads); }

  // Floats in one atomic addition.
  static constexpr int add_width = 1;
  static PK_DEVICE void add(float* to, const float* values) { atomic_add(to, *values); }

 protected:
  // Dependent, as only some atoms have what is asked of it.
  template <class T> PK_DEVICE const Select<sizeof(T) != 0, Atom, void>& atom_for() const { return atom; }

  template <class T, int N> static PK_DEVICE Vector<T, 2 * N> join(const Vector<T, N>& a, const Vector<T, N>& b) {
    Vector<T, 2 * N> both;
    PK_UNROLL for (int w = 0; w < a.words; ++w) both.word[w] = a.word[w], both.word[a.words + w] = b.word[w];
    return both;
  }

  template <class Factor, bool IsRight> static PK_DEVICE constexpr bool has_vectors_along_k() {
    if constexpr (in_registers<Factor>) return is_held<Factor>;
    else if constexpr (Factor::is_transposed != IsRight) return false;
    else return Plain<decltype(unevaluated<Factor>().stored())>::run == vector_size<typename Factor::Element>;
  }

  template <class Factor, bool IsRight> static PK_DEVICE constexpr bool is_shared_along_k() {
    if constexpr (in_registers<Factor> || !has_vectors_along_k<Factor, IsRight>()) return false;
    else return !detail::is_unstaged<Plain<decltype(unevaluated<Factor>().stored())>>;
  }

  template <Side S, bool KMajor, int Depth, bool InAnyOrder, class Tile>
  PK_DEVICE auto load(const Tile& tile, int line, int k) const {
    if constexpr (Depth > Atom::depth<typename Tile::Element>) {
      return atom_for<Tile>().load_wide(tile, line, k);
    } else if constexpr (is_split<Tile>) {
      static_assert(splits<typename Tile::Element>, "this target multiplies floats as they are");
      Terms<S> terms;
      PK_UNROLL for (int t = 0; t < 3; ++t) terms.plane[t] = atom.load<S, KMajor>(tile.terms[t][0], line, k);
      return terms;
    } else if constexpr (splits<typename Tile::Element>) {
      float block[Atom::elements];
      const auto keep = [&](int e, float x) { block[e] = x; };
      if constexpr (InAnyOrder) atom_for<Tile>().load_floats(block, tile, line, k);
      else if constexpr (KMajor) detail::read_block(atom, tile, line, k, keep);
      else detail::read_block(atom, transposed(tile), line, k, keep);
      return to_piece<float, S>(block);
    } else {
      return atom.load<S, KMajor>(tile, line, k);
    }
  }

  template <class Total, class A, class B>
  PK_DEVICE void mma(Total (&sum)[Atom::elements], const A& a, const B& b) const {
    if constexpr (is_same<A, Planes<Side::left>>) {
      if constexpr (Atom::multiplies_tf32 && is_same<B, Planes<Side::right>>)
        if (float_terms < 3) return atom_for<A>().mma_tf32(sum, a.tf32, b.tf32);
      // Matrix units may truncate their sums: go from the smallest terms up, and add to the total outside.
      float product[Atom::elements] = {};
      PK_UNROLL for (int order = 2; order >= 0; --order)
        PK_UNROLL for (int p = 0; p <= order; ++p)
          if (order < float_terms) atom.mma(product, a.plane[p], b.plane[order - p]);
      PK_UNROLL for (int e = 0; e < Atom::elements; ++e) sum[e] += product[e];
      Atom::settle(sum);
    } else {
      atom.mma(sum, a, b);
    }
  }
};

}  // namespace pk
