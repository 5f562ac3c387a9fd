// The host's work around a call: copying host arrays to a device and back, and dividing averages.
#pragma once

#include <memory>
#include <vector>

#include "abi/resources.h"
#include "comm/operand.h"

namespace hccl4py {

// Device memory, and as much pinned host memory to fill it from.
struct StagingBuffer {
  explicit StagingBuffer(size_t size);

  std::byte* on_device() const { return static_cast<std::byte*>(device.get()); }
  std::byte* on_host() const { return static_cast<std::byte*>(pinned.get()); }

  size_t bytes;
  std::unique_ptr<void, AclReleaser<&Library::aclrtFree>> device;
  std::unique_ptr<void, AclReleaser<&Library::aclrtFreeHost>> pinned;
};
using StagingLease = std::unique_ptr<StagingBuffer>;

// Keeps a few idle buffers. Guarded by the GIL.
class StagingPool {
 public:
  StagingLease take(size_t bytes);
  void give_back(std::vector<StagingLease>& buffers);
  void clear() { idle_.clear(); }

 private:
  std::vector<StagingLease> idle_;  // The least recently used first.
};

bool needs_host_work(const Operand& operand);

// In the order of a call's life. The two that queue need no GIL.
void stage(Operands operands, StagingPool& pool, std::vector<StagingLease>& buffers);
void queue_uploads(Operands operands, aclrtStream stream);
void queue_downloads(Operands operands, aclrtStream stream);
void deliver(Operands operands);

}  // namespace hccl4py
