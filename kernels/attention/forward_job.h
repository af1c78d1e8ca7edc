// The forward pass's arguments, and what one job loads and where it writes.
//
// Config: group, the query heads to a key head; packs_heads, to give a tile's rows to a whole group, token by
// token; one_query, if that is one token, whose q then comes as [B, Hkv, group, D];
// split, to share a query's keys among jobs; slices, the jobs that share its output's columns, or if the cache is
// latent, the teams of one job; stages_mask, if the mask comes through a ring;
// page_size, or 0, with Page, the type of a page number.
#pragma once
#include "attention/scoring.h"

namespace attention {

template <class C> struct ForwardArgs {
  using QueryTile = typename C::QueryRing::Tile;
  using KeyTile = typename C::KeyRing::Tile;
  using ValueTile = typename C::ValueRing::Tile;
  using Output = pk::Select<C::split, float, typename C::Element>;
  static constexpr bool gathers_queries = C::packs_heads && !C::one_query;
  static constexpr int page_size = C::page_size ? C::page_size : KeyTile::rows;
  static constexpr int key_run = C::page_size ? pk::power_of_two_in(page_size, KeyTile::rows) : KeyTile::rows;

  PK_FIELDS(
    pk::Source<QueryTile, 4, gathers_queries ? 1 : QueryTile::rows> q;  // [B, H, Tq, D]
    pk::Source<KeyTile, 4, key_run> k;  // [B, Hkv, Tk, D], or [pages, Hkv, page size, D]
    pk::Source<ValueTile, 4, key_run> v;
    pk::Source<typename C::MaskRing::Tile, 4> staged_mask;
    pk::Tensor<const float, 3> k_scale, v_scale;  // as k, without D; a missing one is 1
    pk::Tensor<Output, 4> out;           // [splits x B, H, Tq, Dv]
    pk::Tensor<float, 3> lse, residual;  // [splits x B, H, Tq]; the residual only if split, or kept
    pk::Tensor<const float, 1> sinks;
    pk::Tensor<const typename C::Page, 2> pages;
    pk::Tensor<const int, 4> mask_lists;  // [B, H, query tiles, list]
    Sequences<C> sequences;
    Scoring<C> scoring;
    Schedule schedule;
    int splits;
    pk::Jobs jobs;
  )
  static constexpr bool pk_starts_early = true;
};

template <class C> struct ForwardJob {
  using Args = ForwardArgs<C>;
  static constexpr int queries = Args::QueryTile::rows, keys = Args::KeyTile::rows, value_size = Args::ValueTile::cols;
  static constexpr int heads_in_tile = C::packs_heads ? C::group : 1, page_size = Args::page_size;
  // Where tiles of queries and of keys do not line up anyway, the short one comes first, and so sees fewest keys.
  static constexpr bool starts_short = queries > keys && queries % keys != 0;

  Sequence<C> sequence;
  int first_head, first_row, end_row, split, slice;
  int key_origin, key_end;  // tiles are counted from the origin
  TileRange<C> tiles;
  int has_lost_keys;

  static PK_DEVICE ForwardJob describe(const Args& args, pk::uint32 number) {
    const pk::uint32 splits = C::split ? args.splits : 1;
    constexpr int slices = C::latent ? 1 : C::slices;
    constexpr int sharing_keys = C::split ? slices : slices * C::group / heads_in_tile;
    number = pk::by_chiplet<sharing_keys>(number, args.jobs.count);
    const auto turn = args.schedule.turn(number / (splits * slices));
    const Slot<C> slot =
        args.sequences.query_slot(turn.batch, args.schedule.slots - 1 - turn.rank, queries, heads_in_tile);
    const int all_rows = slot.sequence.queries * heads_in_tile;
    const int lacking = starts_short ? (queries - all_rows % queries) % queries : 0;
    const int first = slot.tile * queries - lacking;
    ForwardJob job{slot.sequence, turn.head * heads_in_tile, pk::max(first, 0), pk::min(first + queries, all_rows),
                   int(number / slices % splits), int(number % slices)};
    if (job.rows() <= 0) return job;
    job.has_lost_keys = args.sequences.has_lost_keys(job.sequence);

    const int last_query = job.query(pk::min(job.rows(), +queries) - 1);
    const Span seen = args.sequences.keys_seen(job.sequence, job.query(0), last_query);
    // Pages before a window may have been freed, so its first tile starts as late as it can.
    job.key_origin = C::mask_lists ? 0 : seen.begin / Args::key_run * Args::key_run, job.key_end = seen.end;
    job.tiles = TileRange<C>::over({seen.begin - job.key_origin, seen.end - job.key_origin}, keys, job.mask_list(args));
    if (C::split) {
      const int each = job.tiles.count / splits, longer = job.tiles.count % splits;
      job.tiles = {job.tiles.first + job.split * each + pk::min(job.split, longer), each + (job.split < longer)};
    }
    return job;
  }

  // From the tile's first on, and perhaps past its last. The sequence's end needs no register of its own.
  PK_DEVICE int rows() const { return (starts_short ? end_row : sequence.queries * heads_in_tile) - first_row; }
  PK_DEVICE int query(int row) const { return pk::uint32(first_row + row) / heads_in_tile; }
  PK_DEVICE int head(int row) const { return first_head + pk::uint32(first_row + row) % heads_in_tile; }
  PK_DEVICE int output_batch(const Args& args) const {
    return (C::split ? split * args.schedule.batch : 0) + sequence.batch();
  }

  PK_DEVICE VisibleTile tile(const Args& args, int step) const { return tiles.at(step, mask_list(args)); }
  PK_DEVICE int first_key(VisibleTile tile) const { return (C::window ? key_origin : 0) + tile.number * keys; }

  PK_DEVICE auto output(const Args& args) const {
    const auto& out = args.out;
    const auto row_at = [&out, job = *this, batch = output_batch(args)](int row) {
      return out.at(batch, job.head(row), job.sequence.query_row(job.query(row)));
    };
    const int cols = out.size[3], first_col = C::slices > 1 ? slice * value_size : 0;
    if constexpr (Args::gathers_queries)
      return pk::GatheredView<pk::Plain<decltype(row_at)>>{row_at, 0, 0, rows(), cols, out.matrix(0, 0).is_vectorised()}
          .from(0, first_col);
    else
      return pk::View<typename Args::Output>{row_at(0), out.stride[C::one_query ? 1 : 2], rows(), cols}
          .from(0, first_col);
  }

  PK_DEVICE bool has_bad_page(const Args& args) const {
    if (tiles.count == 0) return false;
    const int begin = first_key(tile(args, 0)), end = pk::min(first_key(tile(args, tiles.count - 1)) + keys, key_end);
    int bad = 0;
    for (int n = begin / page_size + pk::lane_index(); n * page_size < end; n += pk::wave_size)
      bad |= pk::uint64(*args.pages.at(sequence.number, n)) >= pk::uint64(args.k.size(0));
    return pk::wave_reduce(bad, pk::Max{});
  }

  // Keys past the end are masked, so they may be anything. Values are not: zero times NaN is NaN.
  PK_DEVICE auto loads(const Args& args) const {
    const auto k = key_tiles<C::latent>(args, args.k, 0);
    const auto v = key_tiles<true>(args, args.v, slice * value_size);
    if constexpr (C::latent) return pk::loads(k, query_tile(args.q));
    else if constexpr (C::stages_mask) return pk::loads(k, v, query_tile(args.q), mask_tiles(args));
    else return pk::loads(k, v, query_tile(args.q));
  }

  // In k and v.
  PK_DEVICE pk::Corner<4> place_of_key(const Args& args, pk::uint32 key) const {
    if (C::page_size != 0) return paged(args, sequence.number, first_head / C::group, key, 0);
    return pk::corner(sequence.batch(), first_head / C::group, sequence.key_row(key), 0);
  }

 private:
  PK_DEVICE const int* mask_list(const Args& args) const {
    return args.mask_lists.at(sequence.number, first_head, first_row / queries);
  }

  static PK_DEVICE pk::Corner<4> paged(const Args& args, int sequence, int head, pk::uint32 key, int col) {
    const auto page = pk::clamp<typename C::Page>(*args.pages.at(sequence, key / page_size), 0, args.k.size(0) - 1);
    return pk::corner(page, head, key % page_size, col);
  }

  PK_DEVICE auto mask_tiles(const Args& args) const {
    return args.staged_mask.tiles(tiles.count, [&args, job = *this](int step) {
      return pk::corner(job.sequence.number, job.first_head, job.first_row, job.first_key(job.tile(args, step)));
    });
  }

  template <class Source> PK_DEVICE auto query_tile(const Source& source) const {
    if constexpr (C::one_query) {
      return source.tile_at(sequence.batch(), first_head / C::group, first_row, 0).once(tiles.count > 0);
    } else if constexpr (Args::gathers_queries) {
      return source.tile_at(0, 0, 0, 0).once(tiles.count > 0).gathered(rows(), [job = *this](pk::Corner<4> at) {
        return pk::corner(job.sequence.batch(), job.head(at.row()), job.sequence.query_row(job.query(at.row())),
                          at.col());
      });
    } else {
      return source.tile_at(sequence.batch(), first_head, sequence.query_row(first_row), 0).once(tiles.count > 0);
    }
  }

  template <bool Zeroes, class Source> PK_DEVICE auto key_tiles(const Args& args, const Source& source, int col) const {
    const auto walk = source.tiles(tiles.count, [&args, job = *this, col](int step) {
      const int row = job.sequence.key_row(job.first_key(job.tile(args, step)));
      return pk::corner(job.sequence.batch(), job.first_head / C::group, row, col);
    });
    if constexpr (C::page_size != 0) {
      return walk.gathered(key_end, [&args, number = sequence.number, last = key_end - 1](pk::Corner<4> at) {
        return paged(args, number, at.index[1], pk::min(at.row(), last), at.col());
      });
    } else if constexpr (Zeroes && (C::packed || C::key_counts)) {
      return walk.before_row(sequence.key_row(sequence.keys));
    } else {
      return walk;
    }
  }
};

}  // namespace attention
