// The host's work around a call. An array is *staged* if the operator cannot use it as it lies: it
// is strided or joined, its memory cannot be held, or a chip needs it moved or converted.
#pragma once

#include <memory>
#include <vector>

#include "abi/waiting.h"
#include "arrays/operand.h"
#include "backend/backend.h"

namespace hccl4py {

// Device memory. Beside a chip, pinned host memory of the same size is added when first needed.
struct StagingBuffer {
  explicit StagingBuffer(size_t size);

  std::byte* on_device() const { return static_cast<std::byte*>(device.get()); }
  std::byte* on_host() const {
    return static_cast<std::byte*>(pinned ? pinned.get() : device.get());
  }

  size_t bytes;
  std::unique_ptr<void, AclReleaser<&Library::aclrtFree>> device;
  PinnedMemory pinned;
  Clock::time_point idle_since;
  // What its present call copies to the device, and back.
  size_t upload_bytes = 0;
  size_t download_bytes = 0;
};
using StagingLease = std::unique_ptr<StagingBuffer>;

// Keeps idle buffers for the next call: a few MiB indefinitely, and any surplus for one second.
// Guarded by the GIL.
class StagingPool {
 public:
  StagingLease take(size_t bytes);
  void give_back(std::vector<StagingLease>& buffers);
  bool has_surplus() const { return idle_bytes() > size_t{4} << 20; }
  // Frees the surplus that has been idle for long enough.
  void trim();
  void clear() { idle_.clear(); }

 private:
  size_t idle_bytes() const;

  std::vector<StagingLease> idle_;  // The least recently used first.
};

// False for an NPU tensor, which torch stages on its own stream; see placement.h.
bool is_staged(const Operand& operand);

// In the order of a call's life. queue_copies comes before and after the C call, and needs no GIL.
void stage(Operands operands, StagingPool& pool, std::vector<StagingLease>& buffers);
void queue_copies(std::span<const StagingLease> buffers, aclrtMemcpyKind kind, aclrtStream stream);
void deliver(Operands operands);

}  // namespace hccl4py
