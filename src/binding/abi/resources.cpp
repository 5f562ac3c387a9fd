#include "abi/resources.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <bit>

namespace hccl4py {
namespace {

struct ForkState {
  unsigned count = 0;
  // Replaced in a child, where a thread that no longer exists may hold one.
  std::array<std::mutex, 64>* mutexes = new std::array<std::mutex, 64>;
};

ForkState& fork_state() {
  static ForkState state = [] {
    pthread_atfork(nullptr, nullptr, [] { fork_state() = {fork_state().count + 1}; });
    return ForkState{};
  }();
  return state;
}

}  // namespace

unsigned fork_count() { return fork_state().count; }

std::mutex& queuing_mutex(int32_t device) {
  auto& mutexes = *fork_state().mutexes;
  return mutexes[static_cast<size_t>(device) % mutexes.size()];
}

void ContextScope::enter(aclrtContext context) {
  recent_explanation();
  // If this fails, so does the next call, with a better explanation.
  the_library.aclrtSetCurrentContext(context);
}

void copy_now(void* to, const void* from, size_t bytes, aclrtMemcpyKind kind) {
  // Releases before 9.1 refuse to copy nothing.
  if (bytes != 0) call(the_library.aclrtMemcpy, to, bytes, from, bytes, kind);
}

OwnedStream create_stream() {
  aclrtStream stream = nullptr;
  call(the_library.aclrtCreateStream, &stream);
  return OwnedStream(stream);
}

SharedEvent record_event(aclrtStream stream) {
  aclrtEvent created = nullptr;
  call(the_library.aclrtCreateEvent, &created);
  SharedEvent event(created, AclReleaser<&Library::aclrtDestroyEvent>());
  call(the_library.aclrtRecordEvent, created, stream);
  return event;
}

StagingBuffer::StagingBuffer(size_t size) : bytes(size) {
  void* address = nullptr;
  call(the_library.aclrtMalloc, &address, bytes, ACL_MEM_MALLOC_HUGE_FIRST);
  device.reset(address);
  call(the_library.aclrtMallocHost, &address, bytes);
  pinned.reset(address);
}

std::shared_ptr<StagingBuffer> StagingPool::take(size_t bytes) {
  // Sizes are rounded to three significant bits, so that similar calls share a buffer.
  const size_t step = std::max<size_t>(4096, std::bit_floor(bytes) / 4);
  bytes = (bytes + step - 1) / step * step;
  const auto is_free = [](const auto& buffer) { return buffer.use_count() == 1; };
  const auto found = std::ranges::find_if(buffers_, [&](const auto& buffer) {
    return is_free(buffer) && buffer->bytes >= bytes && buffer->bytes <= 2 * bytes;
  });
  if (found != buffers_.end()) {
    std::rotate(found, found + 1, buffers_.end());
    return buffers_.back();
  }
  constexpr ptrdiff_t kMostFree = 8;
  for (ptrdiff_t excess = std::ranges::count_if(buffers_, is_free) - kMostFree; excess >= 0;
       --excess) {
    buffers_.erase(std::ranges::find_if(buffers_, is_free));
  }
  try {
    return buffers_.emplace_back(std::make_shared<StagingBuffer>(bytes));
  } catch (const Failure&) {
    // Idle buffers of other sizes may be what fills the device.
    if (std::erase_if(buffers_, is_free) == 0) throw;
  }
  return take(bytes);
}

}  // namespace hccl4py
