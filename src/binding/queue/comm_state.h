// What a queue knows of its communicator: its identity and its first failure. The GIL guards it.
#pragma once

#include "abi/arguments.h"
#include "abi/group.h"
#include "abi/monitor.h"
#include "fork.h"

namespace hccl4py {

struct CommState {
  HcclComm pointer() const { return handle->pointer; }
  std::shared_ptr<Monitor> monitor() const { return Monitor::of(pointer()); }
  bool is_inherited() const { return forks != fork_count; }

  // Raises if the communicator is closed, has failed or belongs to a parent process, or if the
  // thread is in a group.
  void check_usable() const {
    if (is_closed || failure || is_inherited() || pointer() == nullptr ||
        OpenGroup::current() != nullptr) [[unlikely]]
      refuse_use();
  }
  [[noreturn]] void refuse_use() const;

  Failure own_failure(uint32_t result, std::string explanation) const;
  // Only the first failure is kept.
  void note_failure(const Failure& cause);

  nb::handle object;  // Python's Communicator, which owns this.
  uint32_t size = 0;
  uint32_t rank = 0;
  int32_t device = 0;
  std::string name;
  std::vector<uint32_t>
      job_ranks;        // Each member's rank in the job; empty if the library cannot say.
  int32_t ordinal = 0;  // Among the communicators that its thread has made.
  Timeout timeout;
  aclrtContext context = nullptr;
  nb::object handle_object;
  CommHandle* handle = nullptr;
  bool owns_handle = true;
  // If false, a call keeps only a reference to a tensor, as in torch's own back ends.
  bool holds_tensors = true;
  bool selects_by_tag = false;
  const unsigned forks = fork_count;

  bool is_closed = false;
  std::optional<Failure> failure;
  mutable bool is_failure_known = false;  // `failure` has been raised.
};

}  // namespace hccl4py
