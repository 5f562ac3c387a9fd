// Owners of a device's resources, for Communicator. None needs the GIL.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "abi/failure.h"

namespace hccl4py {

// How many times this process has been forked from the one that imported the module.
unsigned fork_count();

// HCCL wants the calls of all communicators on a device issued one at a time.
std::mutex& queuing_mutex(int32_t device);

// Makes a context current. If the thread had another, that one is put back.
class ContextScope {
 public:
  explicit ContextScope(aclrtContext context) {
    if (the_library.aclrtGetCurrentContext(&previous_) != ACL_SUCCESS || previous_ != context)
        [[unlikely]] {
      enter(context);
    } else {
      previous_ = nullptr;
    }
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() {
    if (previous_ != nullptr) the_library.aclrtSetCurrentContext(previous_);
  }

 private:
  static void enter(aclrtContext context);
  aclrtContext previous_ = nullptr;
};

template <Function<aclError(void*)> Library::* Release>
struct AclReleaser {
  void operator()(void* resource) const {
    if ((the_library.*Release)(resource) != ACL_SUCCESS) recent_explanation();
  }
};
using OwnedStream = std::unique_ptr<void, AclReleaser<&Library::aclrtDestroyStream>>;
using SharedEvent = std::shared_ptr<void>;

// Done when it returns. It does not wait for queued work.
void copy_now(void* to, const void* from, size_t bytes, aclrtMemcpyKind kind);

OwnedStream create_stream();
SharedEvent record_event(aclrtStream stream);

// Device memory, and as much pinned host memory to fill it from.
struct StagingBuffer {
  explicit StagingBuffer(size_t size);

  std::byte* on_device() const { return static_cast<std::byte*>(device.get()); }
  std::byte* on_host() const { return static_cast<std::byte*>(pinned.get()); }

  size_t bytes;
  std::unique_ptr<void, AclReleaser<&Library::aclrtFree>> device;
  std::unique_ptr<void, AclReleaser<&Library::aclrtFreeHost>> pinned;
};

// A buffer is free again once only the pool refers to it. Guarded by the GIL.
class StagingPool {
 public:
  std::shared_ptr<StagingBuffer> take(size_t bytes);
  void clear() { buffers_.clear(); }

 private:
  std::vector<std::shared_ptr<StagingBuffer>> buffers_;  // The least recently used first.
};

}  // namespace hccl4py
