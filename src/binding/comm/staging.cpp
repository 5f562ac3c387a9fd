#include "comm/staging.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace hccl4py {
namespace {

bool is_staged(const Operand& operand) {
  return the_library.needs_device_memory && operand.array && !operand.array.device &&
         operand.array.bytes() != 0;
}

void divide_on_device(const Operand& operand) {
  const size_t bytes = operand.array.bytes();
  std::vector<std::byte> copy(bytes);
  copy_now(copy.data(), operand.array.data, bytes, ACL_MEMCPY_DEVICE_TO_HOST);
  divide(*operand.array.element, copy.data(), bytes, operand.divisor);
  copy_now(operand.array.data, copy.data(), bytes, ACL_MEMCPY_HOST_TO_DEVICE);
}

void queue_copy(void* to, const void* from, size_t bytes, aclrtMemcpyKind kind,
                aclrtStream stream) {
  call(the_library.aclrtMemcpyAsync, to, bytes, from, bytes, kind, stream);
}

}  // namespace

StagingBuffer::StagingBuffer(size_t size) : bytes(size) {
  void* address = nullptr;
  call(the_library.aclrtMalloc, &address, bytes, ACL_MEM_MALLOC_HUGE_FIRST);
  device.reset(address);
  call(the_library.aclrtMallocHost, &address, bytes);
  pinned.reset(address);
}

StagingLease StagingPool::take(size_t bytes) {
  // Sizes are rounded to three significant bits, so that similar calls share a buffer.
  const size_t step = std::max<size_t>(4096, std::bit_floor(bytes) / 4);
  bytes = (bytes + step - 1) / step * step;
  const auto found = std::ranges::find_if(idle_, [&](const StagingLease& buffer) {
    return buffer->bytes >= bytes && buffer->bytes <= 2 * bytes;
  });
  if (found != idle_.end()) {
    StagingLease buffer = std::move(*found);
    idle_.erase(found);
    return buffer;
  }
  try {
    return std::make_unique<StagingBuffer>(bytes);
  } catch (const Failure&) {
    // Idle buffers of other sizes may be what fills the device.
    if (idle_.empty()) throw;
  }
  idle_.clear();
  return take(bytes);
}

void StagingPool::give_back(std::vector<StagingLease>& buffers) {
  constexpr size_t kMostIdle = 8;
  for (StagingLease& buffer : buffers) {
    if (idle_.size() == kMostIdle) idle_.erase(idle_.begin());
    idle_.push_back(std::move(buffer));
  }
  buffers.clear();
}

bool needs_host_work(const Operand& operand) { return is_staged(operand) || operand.divisor != 1; }

void stage(Operands operands, StagingPool& pool, std::vector<StagingLease>& buffers) {
  for (Operand& operand : operands) {
    const size_t bytes = is_staged(operand) ? operand.array.bytes() : operand.scratch_bytes;
    if (bytes == 0) continue;
    operand.staging = buffers.emplace_back(pool.take(bytes)).get();
    operand.staged_address = operand.staging->on_device();
    if (operand.is_read) std::memcpy(operand.staging->on_host(), operand.array.data, bytes);
  }
}

void queue_uploads(Operands operands, aclrtStream stream) {
  for (const Operand& operand : operands) {
    if (operand.staging != nullptr && operand.is_read)
      queue_copy(operand.address(), operand.staging->on_host(), operand.array.bytes(),
                 ACL_MEMCPY_HOST_TO_DEVICE, stream);
  }
}

void queue_downloads(Operands operands, aclrtStream stream) {
  for (const Operand& operand : operands) {
    if (operand.staging != nullptr && operand.is_written)
      queue_copy(operand.staging->on_host(), operand.address(), operand.array.bytes(),
                 ACL_MEMCPY_DEVICE_TO_HOST, stream);
  }
}

void deliver(Operands operands) {
  for (const Operand& operand : operands) {
    if (!operand.is_written || operand.array.bytes() == 0) continue;
    if (operand.staging != nullptr) {
      operand.for_each_range([&](ByteRange range) {
        std::memcpy(operand.array.data + range.offset, operand.staging->on_host() + range.offset,
                    range.bytes);
      });
    }
    if (operand.divisor == 1) continue;
    if (operand.array.device && the_library.needs_device_memory) {
      divide_on_device(operand);
    } else {
      divide(*operand.array.element, operand.array.data, operand.array.bytes(), operand.divisor);
    }
  }
}

}  // namespace hccl4py
