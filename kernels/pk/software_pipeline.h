// Runs a loop's products and the arithmetic between them, in the order that suits the target. Provisional.
//
// Where products are asynchronous, one step's run under another step's arithmetic. Elsewhere each step runs as written.
// Either way, the loop acquires and releases each stage's rings, and waits for its result.
#pragma once

namespace pk {
namespace detail {

struct Nothing {
  template <class... Any> PK_DEVICE void operator()(Any...) const {}
  PK_DEVICE void acquire() const {}
  PK_DEVICE void release() const {}
};

template <class Result> constexpr int tiles_in = 1;
template <class Result, int Count> constexpr int tiles_in<Result[Count]> = Count;

template <int Pending, class TeamType, class Result> PK_DEVICE void wait_for(TeamType& team, Result& result) {
  if constexpr (is_class<Result>) team.template wait<Pending>(result);
  else repeat<tiles_in<Result>>([&](auto n) { team.template wait<Pending>(result[decltype(n)::value]); });
}

// Float products are made of several narrower ones, which are waited for as they go.
template <class TeamType, class Rings>
constexpr bool overlaps = TeamType::asynchronous && sizeof(typename Rings::Ring::Tile::Element) < 4;

// With a second stage each, two rings' next tiles have a whole step to arrive if one barrier serves both.
template <class A, class B, class = void> constexpr bool acquires_together = false;
template <class A, class B>
constexpr bool acquires_together<A, B, decltype(acquire(unevaluated<A>().rings, unevaluated<B>().rings))> =
    !Copier::uses_tensor_maps && decltype(A::rings)::Ring::stages > 1 && decltype(B::rings)::Ring::stages > 1;

}  // namespace detail

// What a loop does at each step on the matrix unit: start() begins one product for each tile of `result`, which is a
// tile or an array of them, from the newest tiles of `rings`.
template <class Result, class Rings, class Start, class Prepare = detail::Nothing, class Held = detail::Nothing>
struct Stage {
  static constexpr int products = detail::tiles_in<Result>;

  Result& result;
  Rings rings;
  Start start;
  Prepare prepare;
  Held held;

  // For a second stage: prepare(is_first) runs before each start(), when the step before is done with the result and
  // the operands. `is_first` is a constant, and true only where the loop knows that there was no step before.
  template <class F> PK_DEVICE Stage<Result, Rings, Start, F, Held> after(F f) const {
    return {result, rings, start, f, held};
  }

  // For a first stage: these rings have one tile, which all the steps read.
  template <class H> PK_DEVICE Stage<Result, Rings, Start, Prepare, H> holding(H once) const {
    return {result, rings, start, prepare, once};
  }
};

template <class Result, class Rings, class Start>
PK_DEVICE Stage<Result, Rings, Start> stage(Result& result, Rings rings, Start start) {
  return {result, rings, start, {}, {}};
}

// One stage, whose result nobody reads before the end.
template <class TeamType, class Only> PK_DEVICE void software_pipeline(TeamType& team, int steps, const Only& only) {
  // A product that stays in flight while the next one starts holds its tiles that much longer.
  constexpr int lag = TeamType::asynchronous && decltype(only.rings)::Ring::stages > 1;
  for (int step = 0; step < steps; ++step) {
    only.rings.acquire();
    if constexpr (TeamType::asynchronous) only.start();
    else team.in_turn(only.start);
    team.template wait<lag * Only::products>();
    if (step >= lag) only.rings.release();
  }
  detail::wait_for<0>(team, only.result);
  if (lag && steps > 0) only.rings.release();
}

// A first stage, which may be `no_stage`; arithmetic(step) on its result; and a second stage, which adds to its own.
// finish() runs after the last arithmetic, or at once if there are no steps, and must leave both results alone.
constexpr detail::Nothing no_stage{};

template <class TeamType, class First, class Arithmetic, class Second, class Finish = detail::Nothing>
PK_DEVICE void software_pipeline(TeamType& team, int steps, First first, Arithmetic arithmetic, const Second& second,
                                 Finish finish = {}) {
  // The second stage then lags by a step, if its rings have room for that.
  using SecondRings = decltype(second.rings);
  constexpr bool lags = detail::overlaps<TeamType, SecondRings> && SecondRings::Ring::stages > 1;
  constexpr bool has_first = !is_same<First, detail::Nothing>;
  constexpr bool shares_barrier = !lags && detail::acquires_together<First, Second>;
  const auto acquire_first = [&](auto& stage) {
    if constexpr (shares_barrier) acquire(stage.rings, second.rings);
    else stage.rings.acquire();
  };
  const auto start_second = [&] {
    if (!shares_barrier) second.rings.acquire();
    second.start();
  };
  const auto end_second = [&] { detail::wait_for<0>(team, second.result), second.rings.release(); };
  const auto take_step = [&](int step, auto is_owed) {
    constexpr bool owes_second = decltype(is_owed)::value;
    if constexpr (has_first) {
      if (TeamType::asynchronous) acquire_first(first);
      const auto start_both = [&] {
        if (!TeamType::asynchronous) acquire_first(first);
        first.start();
        if (owes_second) start_second();
      };
      // A turn that lasted until a product's end would keep the other waves idle.
      if constexpr (TeamType::asynchronous && !detail::overlaps<TeamType, SecondRings>) start_both();
      else team.in_turn(start_both);
      detail::wait_for<owes_second * Second::products>(team, first.result);
      first.rings.release();
    } else if (owes_second) {
      start_second();
    }
    arithmetic(step);
    if (owes_second) end_second();
    second.prepare(Constant<lags && !owes_second>{});
    if (!lags) start_second(), end_second();
  };

  if (steps > 0) {
    if constexpr (has_first) first.held.acquire();
    if (lags) take_step(0, Constant<false>{});
    PK_ROLLED for (int step = lags; step < steps; ++step) take_step(step, Constant<lags>{});
    if constexpr (has_first) first.held.release();
    if (lags) start_second();
  }
  finish();
  if (lags) detail::wait_for<0>(team, second.result);
  if (lags && steps > 0) second.rings.release();
}

// Steps that are cut into `Count` parts, each with a product and then arithmetic on it.
//   Spare       whether registers allow a second Slot, so that the next product can run under this arithmetic
//   ReadsTiles  whether the arithmetic reads the rings' newest tiles
template <int Count, bool Spare, bool ReadsTiles> struct InParts {};

namespace detail {

template <int Steps, int Parts, int Lag, bool ReadsTiles, class Slot, class TeamType, class Rings, class Start,
          class Note, class Arithmetic>
PK_DEVICE void take_parts(TeamType& team, Rings rings, Start& start, Note& note, Arithmetic& arithmetic) {
  constexpr int count = Steps * Parts, products = tiles_in<decltype(Slot::result)>;
  Slot slots[1 + Lag];
  repeat<count + Lag>([&](auto turn) {
    constexpr int started = decltype(turn)::value, done = started - Lag;
    if constexpr (started < count) {
      Slot& slot = slots[started % (1 + Lag)];
      if (started % Parts == 0) rings.acquire();
      team.in_turn([&] { start(slot, Constant<started % Parts>{}); });
      note(slot, Constant<started % Parts>{});
    }
    if constexpr (done >= 0) {
      constexpr bool ends_step = done % Parts == Parts - 1;
      Slot& slot = slots[done % (1 + Lag)];
      wait_for<(Lag && started < count) * products>(team, slot.result);
      if (ends_step && !ReadsTiles) rings.release();
      arithmetic(slot, Constant<done % Parts>{});
      if (ends_step && ReadsTiles) rings.release();
    }
  });
}

}  // namespace detail

// A Slot has a `result`, and whatever else goes with one part. Each of the three takes (slot, the part's number):
// start() begins its products, note() copies what it will need from the newest tiles, and arithmetic() uses it all.
template <class Slot, class TeamType, int Parts, bool Spare, bool ReadsTiles, class Rings, class Start, class Note,
          class Arithmetic>
PK_DEVICE void software_pipeline(TeamType& team, int steps, InParts<Parts, Spare, ReadsTiles>, Rings rings, Start start,
                                 Note note, Arithmetic arithmetic) {
  constexpr int lag = Spare && detail::overlaps<TeamType, Rings>;
  // The arithmetic can run on under the next step, unless it reads the tiles.
  constexpr int at_once = lag && !ReadsTiles && Rings::Ring::stages > 1 ? 2 : 1;
  PK_ROLLED for (; steps >= at_once; steps -= at_once)
    detail::take_parts<at_once, Parts, lag, ReadsTiles, Slot>(team, rings, start, note, arithmetic);
  if constexpr (at_once > 1)
    PK_ROLLED for (; steps > 0; --steps)
      detail::take_parts<1, Parts, lag, ReadsTiles, Slot>(team, rings, start, note, arithmetic);
}

// Steps in `Parts` parts, whose left factors come from arithmetic: make(step, part) works one out, and start(part)
// adds its product to `sum`. `part` is a constant. No product runs on into the next part, since some compilers would
// then run all one at a time; other waves' arithmetic covers it.
template <int Parts, class TeamType, class Result, class Rings, class Make, class Start>
PK_DEVICE void software_pipeline(TeamType& team, int steps, Result& sum, Rings rings, Make make, Start start) {
  PK_ROLLED for (int step = 0; step < steps; ++step) {
    repeat<Parts>([&](auto part) {
      make(step, part);
      if (part == 0) rings.acquire();
      start(part);
      team.wait(sum);
    });
    rings.release();
  }
}

// Within one step: products whose results are wanted only at its end, beside one whose result is wanted at once.
// early() and late() each start one of the former; urgent() starts the latter, whose `result` use() then reads.
template <class TeamType, class Early, class Late, class Urgent, class Result, class Use>
PK_DEVICE void software_pipeline(TeamType& team, const Jobs& jobs, Early early, Late late, Urgent urgent,
                                 Result& result, Use use) {
  if constexpr (TeamType::asynchronous) {
    early(), urgent(), late();
    detail::wait_for<1>(team, result);
  } else {
    // Always. Unless the atom keeps products in order, a branch must keep compilers from mixing them, which spills.
    if (Atom::words_ahead > 0 || jobs.count > 0) team.in_turn([&] { early(), late(); });
    urgent();
  }
  use();
}

// Within one step: starts products, and loads from shared memory what their results will be combined with. A load
// would queue behind asynchronous products, so there it goes first. Elsewhere it goes last, which spares registers.
template <class TeamType, class Start, class Load>
PK_DEVICE void software_pipeline(TeamType& team, Start start, Load load) {
  if constexpr (TeamType::asynchronous) load();
  team.in_turn(start);
  if constexpr (!TeamType::asynchronous) load();
}

}  // namespace pk
