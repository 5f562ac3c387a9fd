#include "support/process.h"

#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <system_error>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "blocked_signals.h"
#include "standard_streams.h"
#include "support/error.h"

namespace hccl4py::engine {
namespace {

struct Inheritance {
  std::mutex mutex;  // Held across fork.
  std::unordered_map<const ForkHook*, std::function<void()>> hooks;
  std::unordered_set<int> descriptors;
  std::vector<std::atomic<void*>*> slots;
  unsigned depth = 0;  // Written only in a child that has one thread.
};

Inheritance& inheritance() {
  static Inheritance* const state = [] {
    pthread_atfork([] { inheritance().mutex.lock(); }, [] { inheritance().mutex.unlock(); },
                   [] {
                     Inheritance& parent = inheritance();
                     for (const auto& [hook, action] : parent.hooks) action();
                     for (const int number : parent.descriptors) close(number);
                     for (auto* slot : parent.slots) slot->store(nullptr);
                     parent.hooks.clear();
                     parent.descriptors.clear();
                     parent.slots.clear();
                     ++parent.depth;
                     parent.mutex.unlock();
                   });
    return new Inheritance;
  }();
  return *state;
}

}  // namespace

unsigned fork_depth() { return inheritance().depth; }

bool install_until_fork(std::atomic<void*>& slot, void* candidate) {
  const std::lock_guard lock(inheritance().mutex);
  if (slot.load(std::memory_order_relaxed) != nullptr) return false;
  inheritance().slots.push_back(&slot);
  slot.store(candidate, std::memory_order_release);
  return true;
}

const Digest& process_identity() {
  struct Identity {
    Digest digest = Digest::random();
  };
  return per_process<Identity>().digest;
}

Descriptor::~Descriptor() {
  if (number_ < 0) return;
  const std::lock_guard lock(inheritance().mutex);
  if (inheritance().descriptors.erase(number_) != 0) close(number_);
}

Descriptor Descriptor::try_open(const std::function<int()>& opener) {
  Descriptor opened;
  const std::lock_guard lock(inheritance().mutex);
  fill_standard_streams();
  opened.number_ = opener();
  if (opened) inheritance().descriptors.insert(opened.number_);
  return opened;
}

Descriptor Descriptor::open(const std::string& action, const std::function<int()>& opener) {
  Descriptor opened = try_open(opener);
  if (!opened) fail_system(errno, action);
  return opened;
}

ForkHook::ForkHook(std::function<void()> action) {
  const std::lock_guard lock(inheritance().mutex);
  inheritance().hooks.emplace(this, std::move(action));
}

ForkHook::~ForkHook() {
  const std::lock_guard lock(inheritance().mutex);
  inheritance().hooks.erase(this);
}

std::thread start_thread(const char* name, std::function<void()> body) {
  const BlockedSignals inherited_by_the_thread;
  try {
    return std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      body();
    });
  } catch (const std::system_error& error) {
    fail_system(error.code().value(), "start a thread");
  }
}

}  // namespace hccl4py::engine
