// Where a new token goes in a cache. A block takes one token.
//
// Config: Length and Page, the index tensors' types.
#pragma once

namespace attention {

struct CachePlace {
  int batch, token;
  pk::int64 position, page, row;
  bool exists;
};

template <class C> struct CacheIndex {
  PK_FIELDS(
    pk::Tensor<const typename C::Length, 1> lengths;  // [B]: where each sequence's first new token goes
    pk::Tensor<const typename C::Page, 2> pages;      // [B, most pages]; without it, sequence b has page b alone
    pk::Tensor<typename C::Length, 1> ends;           // [B], optional: the new lengths, or past the capacity if one is
  )

  // No index was checked, so a token may have no place. Also writes `ends`.
  template <class Cache> PK_DEVICE CachePlace place(const Cache& cache, pk::uint32 tokens) const {
    const pk::uint32 blocks = pk::max(tokens, 1u);
    const int batch = pk::block_index() / blocks, token = pk::block_index() % blocks;
    const bool is_paged = pages.size[0] != 0;
    const pk::int64 page_size = cache.size[1], capacity = page_size * (is_paged ? pages.size[1] : 1);
    const pk::int64 length = *lengths.at(batch);
    if (token == 0 && pk::thread_index() == 0 && ends.size[0] != 0)
      *ends.at(batch) = length >= 0 && length <= capacity - tokens ? length + tokens : capacity + 1;
    if (tokens == 0 || length < -token || length >= capacity - token) return {};
    const pk::int64 position = length + token;
    const pk::int64 page = is_paged ? pk::int64(*pages.at(batch, position / page_size)) : batch;
    return {batch, token, position, page, position % page_size, page >= 0 && page < cache.size[0]};
  }
};

}  // namespace attention
