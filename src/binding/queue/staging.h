// The host's work around a call. An array is *staged* if the operator cannot use it as it lies: it
// is strided, one of a list, in host memory beside a chip, or to be averaged on one.
#pragma once

#include <memory>
#include <vector>

#include "abi/resources.h"
#include "arrays/operand.h"

namespace hccl4py {

// Device memory, and beside a chip as much pinned host memory to fill it from.
struct StagingBuffer {
  explicit StagingBuffer(size_t size);

  std::byte* on_device() const { return static_cast<std::byte*>(device.get()); }
  std::byte* on_host() const {
    return static_cast<std::byte*>(pinned ? pinned.get() : device.get());
  }

  size_t bytes;
  std::unique_ptr<void, AclReleaser<&Library::aclrtFree>> device;
  std::unique_ptr<void, AclReleaser<&Library::aclrtFreeHost>> pinned;
  // What its present call copies to the device, and back.
  size_t upload_bytes = 0;
  size_t download_bytes = 0;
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

// torch stages an NPU tensor, on its own stream; see placement.h.
bool is_staged(const Operand& operand);

// In the order of a call's life. The two that queue need no GIL.
void stage(Operands operands, StagingPool& pool, std::vector<StagingLease>& buffers);
void queue_uploads(std::span<const StagingLease> buffers, aclrtStream stream);
void queue_downloads(std::span<const StagingLease> buffers, aclrtStream stream);
void deliver(Operands operands);

}  // namespace hccl4py
