// Process-wide state, and what fork does to it.
//
// A forked child has none of the parent's threads, and must not hold the parent's sockets open.
// So the child closes every Descriptor and abandons every per_process object, then starts afresh.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <utility>

#include "support/digest.h"

namespace hccl4py::engine {

// How many forks separate this process from the one that loaded the engine.
unsigned fork_depth();

// Stores `candidate` if `slot` is empty, until the next fork. Returns whether it did.
bool install_until_fork(std::atomic<void*>& slot, void* candidate);

template <class T>
[[gnu::cold, gnu::noinline]] T& create_in(std::atomic<void*>& slot) {
  auto candidate = std::make_unique<T>();
  if (install_until_fork(slot, candidate.get())) return *candidate.release();
  return *static_cast<T*>(slot.load(std::memory_order_acquire));
}

// The one T of this process. It is never destroyed: other threads may use it during exit.
template <class T>
[[gnu::always_inline]] inline T& per_process() {
  static std::atomic<void*> slot{nullptr};  // Written under the fork lock; release/acquire.
  void* const found = slot.load(std::memory_order_acquire);
  return found != nullptr ? *static_cast<T*>(found) : create_in<T>(slot);
}

// Random, so it tells processes apart across PID namespaces too.
const Digest& process_identity();

// An owned file descriptor that no forked child inherits.
class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  // Runs `opener`, which must not block, with forks held off. Empty, with errno set, on failure.
  static Descriptor try_open(const std::function<int()>& opener);
  static Descriptor open(const std::string& action, const std::function<int()>& opener);

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

// While it lives, a forked child runs `action` first, when the descriptors are still open.
class ForkHook {
 public:
  explicit ForkHook(std::function<void()> action);
  ForkHook(const ForkHook&) = delete;
  ForkHook& operator=(const ForkHook&) = delete;
  ~ForkHook();
};

// Starts a thread that takes no signals, so that they reach the program's own threads.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace hccl4py::engine
