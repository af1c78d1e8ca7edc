// sweep.h's two passes for rows whose neighbours lie side by side in memory. A thread takes a vector of neighbouring
// rows, and a block or a single wave takes a strip of such vectors. A lane's last batch waits in registers, and any
// others are read again.
//
// It takes sweep.h's ops that write, and that hide nothing.
//
// Config: that of row.h; width, the rows in a vector; runs, the vectors in a batch; is_long; threads, resident.
#pragma once
#include "lib/compensated_sum.h"
#include "softmax/batch.h"
#include "softmax/summary.h"

namespace softmax {

template <class C, class Op> class Strip {
 public:
  using Shared = pk::NoShared;
  static constexpr int threads = C::threads, resident = C::resident;

  struct Args {
    PK_FIELDS(
      Rows<C> all;
      typename Op::Args op;
    )
    static constexpr bool pk_starts_early = true;
  };

  static PK_DEVICE void run(const Args& args, Shared&) {
    pk::await_earlier_kernels();
    Strip(args, pk::CountTo<C::width>{}).both_passes();
  }

 private:
  static_assert(Op::exponentiates != Op::sums, "a row has one sum");
  using Total = pk::CompensatedSum<sizeof(typename C::Output) == 4>;

  template <int... Row> PK_DEVICE Strip(const Args& args, pk::Indices<Row...>)
      : place_(place_in(args.all)), lines_(lines_of(args.all, place_)), size_(args.all.size()),
        across_(1 << args.all.log2_rows), ops_{(void(Row), Op(args.op, args.all, place_))...} {}

  static PK_DEVICE Place<C> place_in(const Rows<C>& rows) {
    const pk::uint32 log2_threads = rows.log2_lanes + rows.log2_rows, thread = pk::thread_index();
    const pk::uint32 strip = pk::block_index() * (pk::block_size() >> log2_threads) + (thread >> log2_threads);
    return Place<C>(rows, strip, thread & ((1 << log2_threads) - 1));
  }

  PK_DEVICE void both_passes() {
    const int last = C::is_long ? (size_ - 1) / (place_.lanes * C::runs) : 0;
    float highest[C::width], base[C::width];  // the sums are of exp(score - base)
    Total sums[C::width] = {};
    PK_UNROLL for (int row = 0; row < C::width; ++row) highest[row] = base[row] = -pk::infinity();
    const auto rebase = [&] {
      PK_UNROLL for (int row = 0; row < C::width; ++row) {
        const float before = base[row];
        base[row] = highest[row];
        if (C::is_long && before != base[row]) sums[row].scale(quick_exp_below(before, base[row]));
      }
    };

    PK_ROLLED for (int batch = 0; batch <= last; ++batch) {
      load(batch);
      if constexpr (Op::exponentiates) {
        for_each([&](int row, float a, float b) { highest[row] = pk::max(highest[row], ops_[row].score(a, b)); });
        if (!C::is_long) share(highest, pk::Max{}, 0);
        rebase();
        for_each([&](int row, float a, float b) {
          const bool is_blank = C::is_long && base[row] == -pk::infinity();  // so far: keeps -inf - (-inf) out
          sums[row].add(quick_exp_below(ops_[row].score(a, b), is_blank ? 0.0f : base[row]));
        });
      } else {
        for_each([&](int row, float a, float b) { sums[row].add(ops_[row].term(a, b)); });
      }
    }
    if (Op::exponentiates && C::is_long) share(highest, pk::Max{}, 0), rebase();

    float totals[C::width];
    PK_UNROLL for (int row = 0; row < C::width; ++row) totals[row] = sums[row].value();
    share(totals, pk::Add{}, 1);
    PK_UNROLL for (int row = 0; row < C::width; ++row) ops_[row].finish({base[row], totals[row], totals[row]}, place_);
    PK_ROLLED for (int batch = last; batch >= 0; --batch) {
      if (batch < last) load(batch);
      for_each_run([&](int r) {
        const auto result = [&](int row) { return ops_[row].result(body_.first[r][row], second(r, row), 0); };
        Run<typename C::Output, C::width>::store(lines_.out.at(col(r)), result);
      });
    }
  }

  PK_DEVICE int col(int r) const { return first_col_ + r * place_.lanes; }
  PK_DEVICE float second(int r, int row) const { return C::has_second ? body_.second[r][row] : 0.0f; }

  PK_DEVICE void load(int batch) {
    first_col_ = place_.exists ? batch * C::runs * place_.lanes + place_.lane : size_;
    PK_UNROLL for (int r = 0; r < C::runs; ++r) {
      if (col(r) >= size_) continue;
      body_.first[r].template load<true>(lines_.first.at(col(r)), 1);
      if constexpr (C::has_second) body_.second[r].template load<true>(lines_.second.at(col(r)), 1);
    }
  }

  template <class F> PK_DEVICE void for_each_run(F f) {
    PK_UNROLL for (int r = 0; r < C::runs; ++r) {
      if (col(r) >= size_) continue;
      body_.first[r].forget_floats();
      if constexpr (C::has_second) body_.second[r].forget_floats();
      f(r);
    }
  }

  // Calls f(row, first's element, second's).
  template <class F> PK_DEVICE void for_each(F f) {
    for_each_run([&](int r) {
      PK_UNROLL for (int row = 0; row < C::width; ++row) f(row, body_.first[r][row], second(r, row));
    });
  }

  // Combines each row's values over its lanes, which are across_ threads apart. If they are in several waves, they are
  // in all the block's. Each turn has shared memory of its own.
  template <class Combine> PK_DEVICE void share(float (&values)[C::width], Combine combine, int turn) const {
    using Values = pk::Vector<float, C::width>;
    PK_ROLLED for (int mask = across_; mask < pk::wave_size; mask *= 2)
      PK_UNROLL for (float& x : values) x = combine(x, pk::shuffle_xor(x, mask));
    if (place_.lanes == 1 || place_.lanes * across_ == pk::wave_size) return;
    const int groups = pk::uint32(pk::block_size()) / pk::wave_size;
    Values* const slots = pk::dynamic_shared<Values>() + turn * groups * across_ + place_.row_in_block;
    const pk::uint32 thread = pk::thread_index();
    if (thread % pk::wave_size < across_)
      slots[thread / pk::wave_size * across_] = Values::of([&](int row) { return values[row]; });
    pk::sync_block();
    PK_ROLLED for (int group = 0; group < groups; ++group) {
      const Values theirs = slots[group * across_];
      PK_UNROLL for (int row = 0; row < C::width; ++row)
        values[row] = group == 0 ? theirs[row] : combine(values[row], theirs[row]);
    }
  }

  const Place<C> place_;
  const Lines<C> lines_;
  const int size_, across_;
  Op ops_[C::width];
  int first_col_;
  Body<C> body_;
};

}  // namespace softmax
