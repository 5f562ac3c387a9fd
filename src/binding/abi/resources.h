// Owners of a device's resources, for Communicator.
#pragma once

#include <memory>

#include "abi/failure.h"

namespace hccl4py {

// Makes a context current, and afterwards restores the thread's previous context, if it had any.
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
    if (previous_ != nullptr) [[unlikely]]
      leave();
  }

 private:
  static void enter(aclrtContext context);
  void leave() const;
  aclrtContext previous_ = nullptr;
};

template <Function<aclError(void*)> Library::* Release>
struct AclReleaser {
  void operator()(void* resource) const {
    if ((the_library.*Release)(resource) != ACL_SUCCESS) recent_explanation();
  }
};
using OwnedStream = std::unique_ptr<void, AclReleaser<&Library::aclrtDestroyStream>>;
using PinnedMemory = std::unique_ptr<void, AclReleaser<&Library::aclrtFreeHost>>;
using SharedEvent = std::shared_ptr<void>;

// A synchronous copy. It does not wait for queued work.
void copy_now(void* to, const void* from, size_t bytes, aclrtMemcpyKind kind);

// Whether work on the stream is recorded in a graph, and not run.
bool is_being_captured(aclrtStream stream);

OwnedStream create_stream();
SharedEvent record_event(aclrtStream stream);

}  // namespace hccl4py
