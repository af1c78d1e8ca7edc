// Where the system threads that run a cluster's blocks meet.
#pragma once
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <vector>

namespace pk::host {

class Rendezvous {
 public:
  explicit Rendezvous(int blocks) : blocks_(blocks) {}

  // Gives each block everyone's bytes. False if one of them left instead.
  bool gather(int rank, void* all, const void* mine, int bytes) {
    std::unique_lock lock(mutex_);
    const long long round = round_;
    std::vector<unsigned char>& values = values_[round % 2];  // a block may be a round ahead of the slowest reader
    values.resize(blocks_ * bytes);
    std::memcpy(values.data() + rank * bytes, mine, bytes);
    if (++arrived_ == blocks_) arrived_ = 0, ++round_, changed_.notify_all();
    changed_.wait(lock, [&] { return round_ != round || deserted_; });
    std::memcpy(all, values.data(), values.size());
    return round_ != round;
  }

  void leave() {
    const std::lock_guard lock(mutex_);
    deserted_ = true;
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<unsigned char> values_[2];
  int blocks_, arrived_ = 0;
  long long round_ = 0;
  bool deserted_ = false;
};

}  // namespace pk::host
