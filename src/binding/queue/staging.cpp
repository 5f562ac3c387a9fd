#include "queue/staging.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "arrays/tensor.h"

namespace hccl4py {
namespace {

size_t staged_bytes(const Operand& operand) {
  return is_staged(operand) ? operand.array.bytes() * (operand.widens ? 2 : 1)
                            : operand.scratch_bytes;
}

bool is_out_of_reach(const Array& array) { return array.device && the_library.needs_device_memory; }

void check_whole(Array& array) {
  if (!follow_storage(array))
    throw Failure{HCCL_E_PARA, "",
                  std::string(array.name) + " was resized while its call was queued"};
}

void read_into_buffer(Operand& operand) {
  Array& array = operand.array;
  if (!operand.is_held) check_whole(array);
  if (is_out_of_reach(array)) {
    copy_now(operand.staged_on_host, array.data, array.bytes(), ACL_MEMCPY_DEVICE_TO_HOST);
  } else {
    array.pack(operand.staged_on_host);
  }
  if (operand.is_truth) normalise_truths(operand.staged_on_host, array.count);
  if (operand.widens)
    widen(array.element->reduced_as, operand.staged_on_host,
          array.count * array.element->reduced_units);
}

void copy_result(const Operand& operand) {
  const Array& array = operand.array;
  const std::byte* const result = operand.staged_on_host;
  if (is_out_of_reach(array))
    return copy_now(array.data, result, array.bytes(), ACL_MEMCPY_HOST_TO_DEVICE);
  if (!operand.parts) return array.unpack(result);
  for (const ByteRange range : *operand.parts)
    std::memcpy(array.data + range.offset, result + range.offset, range.bytes);
}

void write_from_buffer(Operand& operand) {
  Array& array = operand.array;
  if (operand.widens || operand.divisor != 1)
    divide_and_narrow(array.element->reduced_as, operand.staged_on_host,
                      array.count * array.element->reduced_units, operand.divisor);
  // If torch has moved the tensor, the calls that were made before that still use the old memory.
  const std::byte* const held = operand.is_held ? array.data : nullptr;
  if (held != nullptr) copy_result(operand);
  check_whole(array);
  if (array.data != held) copy_result(operand);
}

void queue_copy(void* to, const void* from, size_t bytes, aclrtMemcpyKind kind,
                aclrtStream stream) {
  if (bytes != 0 && the_library.needs_device_memory)
    call(the_library.aclrtMemcpyAsync, to, bytes, from, bytes, kind, stream);
}

}  // namespace

StagingBuffer::StagingBuffer(size_t size) : bytes(size) {
  void* address = nullptr;
  call(the_library.aclrtMalloc, &address, bytes, ACL_MEM_MALLOC_HUGE_FIRST);
  device.reset(address);
  if (!the_library.needs_device_memory) return;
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

// The last call's buffers stay whatever their size, since the next call is likely the same.
void StagingPool::give_back(std::vector<StagingLease>& buffers) {
  constexpr size_t kMostIdle = 8;
  constexpr size_t kMostOlderBytes = size_t{32} << 20;
  if (buffers.empty()) return;
  size_t bytes = 0;
  for (const StagingLease& buffer : idle_) bytes += buffer->bytes;
  for (; bytes > kMostOlderBytes; idle_.erase(idle_.begin())) bytes -= idle_.front()->bytes;
  for (StagingLease& buffer : buffers) {
    if (idle_.size() == kMostIdle) idle_.erase(idle_.begin());
    idle_.push_back(std::move(buffer));
  }
  buffers.clear();
}

bool is_staged(const Operand& operand) {
  const Array& array = operand.array;
  if (!array || array.bytes() == 0 || array.is_npu_tensor()) return false;
  return array.layout || operand.must_stage ||
         (the_library.needs_device_memory &&
          (!array.device || operand.widens || operand.divisor != 1 || operand.is_truth));
}

void stage(Operands operands, StagingPool& pool, std::vector<StagingLease>& buffers) {
  for (size_t first = 0, end = 0; first < operands.size(); first = end) {
    size_t bytes = 0;
    do {
      bytes += staged_bytes(operands[end++]);
    } while (end < operands.size() && operands[end].joins_previous);
    if (bytes == 0) continue;
    StagingBuffer& buffer = *buffers.emplace_back(pool.take(bytes));
    buffer.upload_bytes = operands[first].is_read ? bytes : 0;
    buffer.download_bytes = operands[first].is_written ? bytes : 0;
    size_t offset = 0;
    for (Operand& operand : operands.subspan(first, end - first)) {
      operand.staged_address = buffer.on_device() + offset;
      operand.staged_on_host = buffer.on_host() + offset;
      offset += staged_bytes(operand);
      if (operand.is_read) read_into_buffer(operand);
    }
  }
}

void queue_uploads(std::span<const StagingLease> buffers, aclrtStream stream) {
  for (const StagingLease& buffer : buffers)
    queue_copy(buffer->on_device(), buffer->on_host(), buffer->upload_bytes,
               ACL_MEMCPY_HOST_TO_DEVICE, stream);
}

void queue_downloads(std::span<const StagingLease> buffers, aclrtStream stream) {
  for (const StagingLease& buffer : buffers)
    queue_copy(buffer->on_host(), buffer->on_device(), buffer->download_bytes,
               ACL_MEMCPY_DEVICE_TO_HOST, stream);
}

void deliver(Operands operands) {
  for (Operand& operand : operands) {
    if (operand.is_written && operand.staged_on_host != nullptr) write_from_buffer(operand);
  }
}

}  // namespace hccl4py
