// Runs a grid on the CPU: a fiber for each lane, and blocks spread over threads.
// It is unforgiving on purpose. Shared memory starts as NaN, a copy spoils its destination until it is waited for,
// and a wave runs as far ahead of the others as its barriers let it.
#include "host/runtime.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <string>
#include <system_error>
#include <thread>
#include <unordered_map>
#include <vector>

#include "host/banks.h"
#include "host/faults.h"
#include "host/fiber.h"
#include "host/rendezvous.h"

namespace pk::host {

extern "C" {
__attribute__((visibility("default"))) BankTotals* pk_bank_totals;  // null unless someone is counting
}

namespace {

constexpr int poison = 0xff;  // NaN in every float format
constexpr int barrier_count = 16, widest_wave = 64;

class Worker;
struct Wave;

struct Scheduling {
  Worker* worker;
  Wave* wave;
  int meetings;
  Fiber fiber;
};

// In this order, all that a switch of fibers touches lies together, ahead of the lane's long queue of products.
struct Task : Scheduling, Lane {};

using Tasks = std::vector<Task*>;

struct Wave {
  int lanes = 0, running = 0;
  CallSite shuffle = {};  // of the meeting that lanes are waiting at
  Collective step = nullptr;
  void* arguments[widest_wave] = {};
  Tasks waiting;
};

struct Barrier {
  int arrived = 0, expected = 0;
  Tasks waiting;
};

struct DeferredWrites {
  std::vector<std::pair<void*, int>> places;
  std::vector<unsigned char> bytes;
};

// What the workers of one launch share.
struct Progress {
  std::atomic<long long> next_block;
  Rendezvous cluster;
};

// Runs one block at a time on the calling thread.
class Worker {
 public:
  // Returns what went wrong, or nothing.
  std::string run(const Entry& entry, const Grid& grid, void* const* parameters, Progress& progress, int number) {
    cluster_ = &progress.cluster;
    entry_ = &entry, grid_ = &grid, parameters_ = parameters, current_ = entry.current_lane();
    error_.clear();
    void* shared = nullptr;
    if (posix_memalign(&shared, 1024, std::max(grid.shared_bytes, 1))) throw std::bad_alloc();
    const std::unique_ptr<void, void (*)(void*)> owner(shared, std::free);
    shared_ = static_cast<unsigned char*>(shared);

    const long long plane = 1LL * grid.blocks[0] * grid.blocks[1], blocks = plane * grid.blocks[2];
    const auto after = [&](long long block) {
      return grid.cluster_blocks > 1 ? block + grid.cluster_blocks : progress.next_block++;
    };
    const auto next = [&](long long block) {  // a rehearsal takes the first block and the last
      return !grid.rehearses ? after(block) : block < 0 ? 0 : std::max(block + 1, blocks - 1);
    };
    std::optional<FaultCatcher> catcher;
    if (grid.rehearses) catcher.emplace([] { active->fail(static_cast<Task&>(**active->current_), too_early); });
    for (long long block = number - grid.cluster_blocks; error_.empty() && (block = next(block)) < blocks;) {
      block_[0] = block % grid.blocks[0], block_[1] = block % plane / grid.blocks[0], block_[2] = block / plane;
      random_.seed(grid.shuffle_seed + block);
      run_block();
      if (pk_bank_totals) banks_.add_to(*pk_bank_totals);
    }
    if (!error_.empty()) progress.next_block = blocks;
    return error_;
  }

 private:
  void run_block() {
    const int* size = grid_->threads;
    running_ = size[0] * size[1] * size[2];
    std::memset(shared_, poison, grid_->shared_bytes);
    waves_.assign((running_ - 1) / grid_->wave_size + 1, {});
    std::fill_n(barriers_, barrier_count, Barrier{});
    ready_.clear(), sleepers_.clear(), deferred_.clear();
    while (int(tasks_.size()) < running_) tasks_.emplace_back(new Task);

    for (int n = running_ - 1; n >= 0; --n) {
      Task& task = *tasks_[n];
      task.services = &services, task.grid = grid_, task.block = block_, task.shared = shared_, task.worker = this;
      task.number = n, task.wave = &waves_[n / grid_->wave_size], task.meetings = 0, task.shuffle = {};
      task.thread[0] = n % size[0], task.thread[1] = n / size[0] % size[1], task.thread[2] = n / (size[0] * size[1]);
      task.copy_groups_closed = task.copy_groups_landed = task.products_queued = 0;
      task.fiber.start(run_lane, n);
      ++task.wave->lanes, ++task.wave->running;
      ready_.push_back(&task);
    }
    active = this, has_awaited_ = false;
    run_next(home_);
    if (!error_.empty() || has_awaited_) return;
    if (running_) report(deadlock());
    // The next kernel waits only for this one, and counts on it to have waited for those before.
    else if (grid_->rehearses) report("the kernel starts early, and never calls pk::await_earlier_kernels()");
  }

  std::string deadlock() const {
    for (const Wave& wave : waves_)
      if (!wave.waiting.empty() && wave.shuffle.file) return skipped_shuffle(*wave.waiting[0]);
    return "deadlock: " + std::to_string(running_) + " lanes wait for what never comes";
  }

  static std::string place_of(const Lane& lane) {
    const char* folder_end = std::strrchr(lane.shuffle.file, '/');
    return (folder_end ? folder_end + 1 : lane.shuffle.file) + (":" + std::to_string(lane.shuffle.line));
  }

  static std::string skipped_shuffle(const Lane& at) {
    return place_of(at) + ": some lanes of the wave skip this shuffle, which all of them must make";
  }

  static void run_lane() {
    Worker& worker = *active;
    Task& task = static_cast<Task&>(**worker.current_);
    task.fiber.entered();
    worker.entry_->run(worker.parameters_);
    // As on a GPU, nobody waits for a lane that has returned.
    --worker.running_, --task.wave->running;
    worker.open_if_complete(*task.wave);
    worker.open_if_complete(worker.barriers_[0]);
    worker.run_next(task.fiber);
  }

  void run_next(Fiber& from) {
    if (ready_.empty()) return from.switch_to(home_);
    if (grid_->shuffle_seed) std::swap(ready_.back(), ready_[random_() % ready_.size()]);
    Task* next = ready_.back();
    ready_.pop_back();
    *current_ = next;
    if (&next->fiber != &from) from.switch_to(next->fiber);
  }

  void make_ready(Tasks& tasks) {
    ready_.insert(ready_.end(), tasks.rbegin(), tasks.rend());
    tasks.clear();
  }

  void open_if_complete(Wave& wave) {
    if (wave.waiting.empty() || int(wave.waiting.size()) < wave.running) return;
    if (wave.shuffle.file && wave.running < wave.lanes) return;  // deadlock() will tell
    for (Task* task : wave.waiting) task->shuffle = {};
    if (wave.step) wave.step(wave.arguments);
    std::fill_n(wave.arguments, widest_wave, nullptr);
    make_ready(wave.waiting);
  }

  void open_if_complete(Barrier& barrier) {
    if (barrier.arrived < (barrier.expected ? barrier.expected : running_)) return;
    barrier.arrived = 0;
    make_ready(barrier.waiting);
  }

  void report(const std::string& why) {
    error_ = "block (" + std::to_string(block_[0]) + ", " + std::to_string(block_[1]) + ", " +
             std::to_string(block_[2]) + "): " + why;
  }

  // One file's name may lie at two addresses.
  [[gnu::cold]] void require_same_shuffle(const Task& first, Task& task) {
    const bool both_shuffle = first.shuffle.file && task.shuffle.file;
    if (both_shuffle && place_of(first) == place_of(task)) return;
    report(skipped_shuffle(first.shuffle.file ? first : task) + (both_shuffle ? ", for one at " + place_of(task) : ""));
    task.fiber.switch_to(home_);
  }

  // ---- Services

  void meet(Task& task, void* argument, Collective step) {
    Wave& wave = *task.wave;
    if (wave.waiting.empty()) wave.shuffle = task.shuffle, wave.step = step;
    if (wave.shuffle.file != task.shuffle.file || wave.shuffle.line != task.shuffle.line)
      require_same_shuffle(*wave.waiting[0], task);
    if (wave.step != step) fail(task, "the lanes of a wave made different wave-wide calls");
    ++task.meetings;
    wave.arguments[task.number & (grid_->wave_size - 1)] = argument;
    wave.waiting.push_back(&task);
    open_if_complete(wave);
    run_next(task.fiber);
  }

  void barrier(Task& task, int id, int threads, bool wait) {
    if (id < 0 || id >= barrier_count) fail(task, "no such barrier");
    Barrier& barrier = barriers_[id];
    if (barrier.arrived && barrier.expected != threads) fail(task, "lanes disagree on a barrier's thread count");
    barrier.expected = threads;
    ++barrier.arrived, ++task.meetings;
    if (wait) barrier.waiting.push_back(&task);
    open_if_complete(barrier);
    if (wait) run_next(task.fiber);
  }

  void sleep(Task& task, const void* on) {
    sleepers_[on].push_back(&task);
    run_next(task.fiber);
  }

  // A producer, which is a block's last wave, always goes first: it then overwrites whatever it is allowed to.
  void wake(Task& waker, const void* on) {
    Tasks& sleepers = sleepers_[on];
    if (sleepers.empty() || sleepers.front()->number > waker.number) return make_ready(sleepers);
    ready_.insert(ready_.begin(), sleepers.rbegin(), sleepers.rend());
    sleepers.clear();
  }

  void defer(Task& task, Key key, void* to, const void* bytes, int count) {
    const unsigned char *start = static_cast<unsigned char*>(to), *end = shared_ + grid_->shared_bytes;
    if (start >= shared_ && start < end && start + count > end) fail(task, "a copy runs past the end of shared memory");
    DeferredWrites& writes = deferred_[key];
    const auto* source = static_cast<const unsigned char*>(bytes);
    writes.places.emplace_back(to, count);
    writes.bytes.insert(writes.bytes.end(), source, source + count);
    std::memset(to, poison, count);
  }

  void land(Task&, Key key) {
    const auto found = deferred_.find(key);
    if (found == deferred_.end()) return;
    const unsigned char* bytes = found->second.bytes.data();
    for (const auto& [to, count] : found->second.places) std::memcpy(to, bytes, count), bytes += count;
    deferred_.erase(found);
  }

  void gather(Task& task, void* all, const void* mine, int bytes) {
    if (!cluster_->gather(block_[0] % grid_->cluster_blocks, all, mine, bytes))
      fail(task, "another block of the cluster ended before it gathered");
  }

  void access(Task& task, const void* address, int bytes, bool writes) {
    const auto offset = reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(shared_);
    if (offset >= std::uintptr_t(grid_->shared_bytes)) return;
    banks_.note(task.number / grid_->wave_size, task.number % grid_->wave_size, task.meetings, offset, bytes, writes);
  }

  void await(Task& task) {
    has_awaited_ = true;
    run_next(task.fiber);
  }

  void fail(Task& task, const char* why) {
    report((task.shuffle.file ? place_of(task) + ": " : "") + "thread " + std::to_string(task.number) + ": " + why);
    task.fiber.switch_to(home_);
  }

  template <auto Method, class... Argument> static void serve(Lane& lane, Argument... argument) {
    Task& task = static_cast<Task&>(lane);
    (task.worker->*Method)(task, argument...);
  }

  static const Services services;
  static inline thread_local Worker* active = nullptr;

  const Entry* entry_;
  const Grid* grid_;
  void* const* parameters_;
  Lane** current_;
  Rendezvous* cluster_;
  unsigned char* shared_;
  int block_[3], running_;
  bool has_awaited_;
  Fiber home_;
  std::vector<std::unique_ptr<Task>> tasks_;
  std::vector<Wave> waves_;
  Barrier barriers_[barrier_count];
  Tasks ready_;
  std::unordered_map<const void*, Tasks> sleepers_;
  std::unordered_map<Key, DeferredWrites> deferred_;
  BankCounter banks_;
  std::minstd_rand random_;
  std::string error_;
};

const Services Worker::services = {serve<&Worker::meet>,  serve<&Worker::barrier>, serve<&Worker::sleep>,
                                   serve<&Worker::wake>,  serve<&Worker::defer>,   serve<&Worker::land>,
                                   serve<&Worker::gather>, serve<&Worker::access>, serve<&Worker::await>,
                                   serve<&Worker::fail>};

// Mapping a block's stacks costs more than most launches, so workers are kept.
class WorkerPool {
 public:
  // A fork must not copy a mutex while another thread holds it.
  WorkerPool() {
    const auto unlock = [] { mutex_.unlock(), FaultCatcher::mutex.unlock(); };
    pthread_atfork([] { FaultCatcher::mutex.lock(), mutex_.lock(); }, unlock, unlock);
  }

  std::unique_ptr<Worker> take() {
    const std::lock_guard lock(mutex_);
    if (idle_.empty()) return std::make_unique<Worker>();
    auto worker = std::move(idle_.back());
    idle_.pop_back();
    return worker;
  }

  void give_back(std::unique_ptr<Worker> worker) {
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(worker));
  }

 private:
  static inline std::mutex mutex_;
  std::vector<std::unique_ptr<Worker>> idle_;
} pool;

}  // namespace

// Returns 0, or 1 with the reason in `message`.
extern "C" __attribute__((visibility("default"))) int pk_launch(const Entry* entry, const Grid* grid,
                                                                void* const* parameters, char* message, int capacity) {
  *entry->counts_banks = pk_bank_totals;
  Progress progress{{0}, Rendezvous(grid->cluster_blocks)};
  std::vector<std::string> errors(grid->workers);
  const auto work = [&](int n) {
    try {
      auto worker = pool.take();
      errors[n] = worker->run(*entry, *grid, parameters, progress, n);
      pool.give_back(std::move(worker));
    } catch (const std::bad_alloc&) {
      errors[n] = "out of memory for the lanes' stacks; lower torch.set_num_threads()";
    }
    progress.cluster.leave();
  };
  std::vector<std::thread> helpers;
  try {
    for (int n = 1; n < grid->workers; ++n) helpers.emplace_back(work, n);
  } catch (const std::system_error&) {
    progress.cluster.leave();  // without clusters, the threads that did start share all the blocks
  }
  work(0);
  for (auto& helper : helpers) helper.join();
  std::fflush(stdout);  // what the kernel printed
  for (const auto& error : errors)
    if (!error.empty()) return std::snprintf(message, capacity, "%s", error.c_str()), 1;
  return 0;
}

}  // namespace pk::host
