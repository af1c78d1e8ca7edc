// Where attention's sequences lie in its tensors, which keys each query sees, and the order of jobs.
//
// Config: packed, if offsets cut one batch row into sequences; window, if there is a left bound;
// key_counts; and the types of the index tensors, QueryOffset, KeyOffset and KeyCount.
#pragma once
#include "lib/packed_batch.h"

namespace attention {

struct Span {
  int begin, end;
};

template <class C> struct Sequence {
  int number;
  int query_origin, queries, key_origin, keys;
  int shift;  // query i sits at key position i + shift

  PK_DEVICE int batch() const { return C::packed ? 0 : number; }
  PK_DEVICE int query_row(int query) const { return (C::packed ? query_origin : 0) + query; }
  PK_DEVICE int key_row(int key) const { return (C::packed ? key_origin : 0) + key; }
};

// A tile of one sequence's queries, or of its keys. Its slot numbers it among all such tiles of the batch row.
template <class C> struct Slot {
  Sequence<C> sequence;
  int tile;
};

template <class C> struct Sequences {
  using Sequence = attention::Sequence<C>;

  PK_FIELDS(
    pk::Tensor<const typename C::QueryOffset, 1> query_offsets;
    pk::Tensor<const typename C::KeyOffset, 1> key_offsets;  // missing for a paged cache
    pk::Tensor<const typename C::KeyCount, 1> key_counts;
    int queries, keys;  // in a batch row
    int left, right;    // keys visible on each side of a query's position
    int top_left;
  )

  // `repeats` is the number of a tile's rows that each query takes.
  PK_DEVICE Slot<C> query_slot(int batch, int slot, int tile_rows, int repeats = 1) const {
    if (!C::packed) return {finished({batch, 0, queries, 0, keys, 0}), slot};
    const int part = query_parts().part_of_slot(slot, tile_rows, repeats);
    Sequence sequence = packed(part);
    if (!is_sequence(part)) sequence.keys = 0;
    return {sequence, slot - (sequence.query_origin * repeats / tile_rows + part)};
  }

  PK_DEVICE Slot<C> key_slot(int batch, int slot, int tile_rows) const {
    if (!C::packed) return query_slot(batch, slot, tile_rows);
    const int part = key_parts().part_of_slot(slot, tile_rows, 1);
    Sequence sequence = packed(part);
    if (!is_sequence(part)) sequence.queries = 0;
    return {sequence, slot - (sequence.key_origin / tile_rows + part)};
  }

  PK_DEVICE int first_query_slot(const Sequence& sequence, int tile_rows) const {
    return C::packed ? sequence.query_origin / tile_rows + sequence.number + 1 : 0;
  }

  // The rows of the key tensors that are the sequence's, whether or not they are in use.
  PK_DEVICE int key_capacity(const Sequence& sequence) const {
    return C::packed ? key_parts().size(sequence.number + 1) : keys;
  }

  // Whether its count says that it has keys for which there is no room.
  PK_DEVICE bool has_lost_keys(const Sequence& sequence) const {
    const bool exists = !C::packed || is_sequence(sequence.number + 1);
    return C::key_counts && exists && *key_counts.at(sequence.number) > sequence.keys;
  }

  // By any of the queries from `first` to `last`.
  PK_DEVICE Span keys_seen(const Sequence& sequence, int first, int last) const {
    return {C::window ? pk::max(first + sequence.shift - left, 0) : 0,
            pk::min(last + sequence.shift + right + 1, sequence.keys)};
  }

  PK_DEVICE Span queries_that_see(const Sequence& sequence, int first, int last) const {
    const int end = C::window ? pk::min(last - sequence.shift + left + 1, sequence.queries) : sequence.queries;
    return {pk::max(first - sequence.shift - right, 0), end};
  }

  // Whether each of the queries from `first` to `last` sees all these keys.
  PK_DEVICE bool all_see(const Sequence& sequence, int first, int last, Span these) const {
    const Span common = keys_seen(sequence, last, first);
    return (!C::window || common.begin <= these.begin) && these.end <= common.end;
  }

 private:
  PK_DEVICE pk::PackedBatch<typename C::QueryOffset> query_parts() const { return {query_offsets, queries}; }
  PK_DEVICE pk::PackedBatch<typename C::KeyOffset> key_parts() const { return {key_offsets, keys}; }
  PK_DEVICE bool is_sequence(int part) const { return part > 0 && part < query_parts().count() - 1; }

  PK_DEVICE Sequence packed(int part) const {
    Sequence sequence{part - 1, query_parts().begin(part), query_parts().size(part), 0, keys, 0};
    if (key_offsets.data) sequence.key_origin = key_parts().begin(part), sequence.keys = key_parts().size(part);
    return is_sequence(part) ? finished(sequence) : sequence;
  }

  PK_DEVICE Sequence finished(Sequence sequence) const {
    if (C::key_counts)
      sequence.keys = int(pk::clamp<typename C::KeyCount>(*key_counts.at(sequence.number), 0, sequence.keys));
    sequence.shift = top_left ? 0 : sequence.keys - sequence.queries;
    return sequence;
  }
};

// Jobs go through the heads of all batch rows a section at a time, so that a section's operands stay in the cache.
// Within a section they go by rank, and a kernel gives its longest jobs the lowest ranks. The last section
// has all the heads from last_start on, as it must be large enough for its short jobs to even out the end.
struct Schedule {
  PK_FIELDS(int batch, heads, slots, section, last_start;)

  struct Turn {
    int batch, head, rank;
  };

  PK_DEVICE Turn turn(pk::uint32 number) const {
    const pk::uint32 first = pk::min<pk::uint32>(number / pk::uint32(section * slots) * section, last_start);
    const pk::uint32 within = number - first * slots, width = first == last_start ? batch * heads - first : section;
    const pk::uint32 head = first + within % width;
    return {int(head / heads), int(head % heads), int(within / width)};
  }
};

}  // namespace attention
