// Where every block is on its own.
#pragma once

#define PK_CLUSTER_ENTRY(name, Args, blocks)

namespace pk {

constexpr int cluster_limit = 1;

namespace detail {

PK_DEVICE void join_cluster() {}
template <class All, class T> PK_DEVICE void gather_in_cluster(All&, const T&) = delete;

}  // namespace detail
}  // namespace pk
