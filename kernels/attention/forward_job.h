// The forward pass's arguments, and what one job loads and where it writes.
//
// Parameters: GROUP, the query heads to a key head; PACKS_HEADS, to give a tile's rows to a whole group, token by
// token; ONE_QUERY, if that is one token, whose q then comes as [B, Hkv, GROUP, D];
// SPLIT, to share a query's keys among jobs; SLICES, the jobs that share its output's columns;
// PAGE_SIZE, or 0, with PAGE, the type of a page number.
#pragma once
#include "attention/scoring.h"

constexpr int heads_in_tile = PACKS_HEADS ? GROUP : 1;
constexpr bool gathers_queries = PACKS_HEADS && !ONE_QUERY;
// Where tiles of queries and of keys do not line up anyway, the short one comes first, and so sees fewest keys.
constexpr bool starts_short = QUERIES > KEYS && QUERIES % KEYS != 0;
constexpr int page_size = PAGE_SIZE ? PAGE_SIZE : KEYS;
constexpr int key_run = PAGE_SIZE ? pk::power_of_two_in(page_size, KEYS) : KEYS;

using QueryTile = pk::SharedTile<ELEMENT, QUERIES, HEAD_SIZE>;
using KeyTile = pk::SharedTile<ELEMENT, KEYS, HEAD_SIZE>;
using ValueTile = pk::SharedTile<ELEMENT, KEYS, VALUE_SIZE>;
using Output = pk::Select<SPLIT, float, ELEMENT>;

struct Args {
  pk::Source<QueryTile, 4, gathers_queries ? 1 : QUERIES> q;  // [B, H, Tq, D]
  pk::Source<KeyTile, 4, key_run> k;                          // [B, Hkv, Tk, D], or [pages, Hkv, page size, D]
  pk::Source<ValueTile, 4, key_run> v;
  pk::Tensor<Output, 4> out;           // [splits x B, H, Tq, Dv]
  pk::Tensor<float, 3> lse, residual;  // [splits x B, H, Tq]; the residual only if split, or kept
  pk::Tensor<const float, 1> sinks;
  pk::Tensor<const PAGE, 2> pages;
  pk::Tensor<const int, 4> mask_lists;  // [B, H, query tiles, list]
  Sequences sequences;
  Scoring scoring;
  Schedule schedule;
  int splits;
  pk::Jobs jobs;

  PK_DEVICE void pk_hints() const {
    if (pk::thread_index() == 0) k.prefetch(), q.prefetch(), v.prefetch();
  }
};

struct Job {
  Sequence sequence;
  int first_head, first_row, end_row, split, slice;
  int key_origin, key_end;  // tiles are counted from the origin
  Route route;
  int has_lost_keys;

  static PK_DEVICE Job describe(const Args& args, pk::uint32 number) {
    const pk::uint32 splits = SPLIT ? args.splits : 1;
    constexpr int sharing_keys = SPLIT ? SLICES : SLICES * GROUP / heads_in_tile;
    number = pk::by_chiplet<sharing_keys>(number, args.jobs.count);
    const auto turn = args.schedule.turn(number / (splits * SLICES));
    const Slot slot =
        args.sequences.query_slot(turn.batch, args.schedule.slots - 1 - turn.rank, QUERIES, heads_in_tile);
    const int all_rows = slot.sequence.queries * heads_in_tile;
    const int lacking = starts_short ? (QUERIES - all_rows % QUERIES) % QUERIES : 0;
    const int first = slot.tile * QUERIES - lacking;
    Job job{slot.sequence, turn.head * heads_in_tile, pk::max(first, 0), pk::min(first + QUERIES, all_rows),
            int(number / SLICES % splits), int(number % SLICES)};
    if (job.rows() <= 0) return job;
    job.has_lost_keys = args.sequences.has_lost_keys(job.sequence);

    const Span seen = args.sequences.keys_seen(job.sequence, job.query(0), job.query(pk::min(job.rows(), QUERIES) - 1));
    // Pages before a window may have been freed, so its first tile starts as late as it can.
    job.key_origin = MASK_LISTS ? 0 : seen.begin / key_run * key_run, job.key_end = seen.end;
    job.route = Route::over({seen.begin - job.key_origin, seen.end - job.key_origin}, KEYS, job.mask_list(args));
    if (SPLIT) {
      const int each = job.route.count / splits, longer = job.route.count % splits;
      job.route = {job.route.first + job.split * each + pk::min(job.split, longer), each + (job.split < longer)};
    }
    return job;
  }

  // From the tile's first on, and perhaps past its last. The sequence's end needs no register of its own.
  PK_DEVICE int rows() const { return (starts_short ? end_row : sequence.queries * heads_in_tile) - first_row; }
  PK_DEVICE int query(int row) const { return pk::uint32(first_row + row) / heads_in_tile; }
  PK_DEVICE int head(int row) const { return first_head + pk::uint32(first_row + row) % heads_in_tile; }
  PK_DEVICE int output_batch(const Args& args) const {
    return (SPLIT ? split * args.schedule.batch : 0) + sequence.batch();
  }

  PK_DEVICE Route::Stop stop(const Args& args, int step) const { return route.stop(step, mask_list(args)); }
  PK_DEVICE int first_key(Route::Stop stop) const { return (WINDOW ? key_origin : 0) + stop.tile * KEYS; }

  PK_DEVICE auto output(const Args& args) const {
    const auto& out = args.out;
    const auto row_at = [&out, job = *this, batch = output_batch(args)](int row) {
      return out.at(batch, job.head(row), job.sequence.query_row(job.query(row)));
    };
    const int cols = out.size[3], first_col = SLICES > 1 ? slice * VALUE_SIZE : 0;
    if constexpr (gathers_queries)
      return pk::GatheredView<pk::Plain<decltype(row_at)>>{row_at, 0, 0, rows(), cols, out.matrix(0, 0).is_vectorised()}
          .from(0, first_col);
    else return pk::View<Output>{row_at(0), out.stride[ONE_QUERY ? 1 : 2], rows(), cols}.from(0, first_col);
  }

  PK_DEVICE const int* mask_list(const Args& args) const {
    return args.mask_lists.at(sequence.number, first_head, first_row / QUERIES);
  }

  PK_DEVICE bool has_bad_page(const Args& args) const {
    if (route.count == 0) return false;
    const int begin = first_key(stop(args, 0)), end = pk::min(first_key(stop(args, route.count - 1)) + KEYS, key_end);
    int bad = 0;
    for (int n = begin / page_size + pk::lane_index(); n * page_size < end; n += pk::wave_size)
      bad |= pk::uint64(*args.pages.at(sequence.number, n)) >= pk::uint64(args.k.size(0));
    return pk::wave_reduce(bad, pk::Max{});
  }

  template <class Source> PK_DEVICE auto query_tile(const Source& source) const {
    if constexpr (ONE_QUERY) {
      return source.tile_at(sequence.batch(), first_head / GROUP, first_row, 0).once(route.count > 0);
    } else if constexpr (gathers_queries) {
      return source.tile_at(0, 0, 0, 0).once(route.count > 0).gathered(rows(), [job = *this](pk::Corner<4> at) {
        return pk::corner(job.sequence.batch(), job.head(at.row()), job.sequence.query_row(job.query(at.row())),
                          at.col());
      });
    } else {
      return source.tile_at(sequence.batch(), first_head, sequence.query_row(first_row), 0).once(route.count > 0);
    }
  }

  template <class Source> PK_DEVICE auto key_tiles(const Args& args, const Source& source, int col, bool zeroes) const {
    const auto tiles = source.tiles(route.count, [&args, job = *this, col](int step) {
      const int row = job.sequence.key_row(job.first_key(job.stop(args, step)));
      return pk::corner(job.sequence.batch(), job.first_head / GROUP, row, col);
    });
    if constexpr (PAGE_SIZE != 0) {
      return tiles.gathered(key_end, [&args, number = sequence.number, last = key_end - 1](pk::Corner<4> at) {
        const pk::uint32 key = pk::min(at.row(), last);
        const PAGE page = pk::clamp<PAGE>(*args.pages.at(number, key / page_size), 0, args.k.size(0) - 1);
        return pk::corner(page, at.index[1], key % page_size, at.col());
      });
    } else {
      return zeroes && (PACKED || KEY_COUNTS) ? tiles.before_row(sequence.key_row(sequence.keys)) : tiles;
    }
  }

  // Keys past the end are masked, so they may be anything. Values are not: zero times NaN is NaN.
  PK_DEVICE auto loads(const Args& args) const {
    return pk::loads(key_tiles(args, args.k, 0, false), key_tiles(args, args.v, slice * VALUE_SIZE, true),
                     query_tile(args.q));
  }
};
