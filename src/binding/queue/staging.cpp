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

bool is_out_of_reach(const Array& array) { return array.device && !backend().reaches_host_memory; }

// A large array that needs no packing or conversion skips pinned memory, which would add a copy.
bool is_copied_directly(const Operand& operand) {
  constexpr size_t kLeastBytes = size_t{256} << 10;
  const Array& array = operand.array;
  return !backend().reaches_host_memory && array && !array.device && array.is_packed() &&
         array.bytes() >= kLeastBytes && !operand.parts && !operand.widens &&
         operand.divisor == 1 && !operand.is_truth;
}

void check_whole(Array& array) {
  if (!follow_storage(array))
    throw Failure{HCCL_E_PARA, "",
                  std::string(array.name) + " was resized while its call was queued"};
}

void read_into_buffer(Operand& operand) {
  std::byte* next = operand.staged_on_host;
  for (Array& piece : operand.array.pieces()) {
    if (!piece.is_held) check_whole(piece);
    if (next == nullptr)
      return copy_now(operand.staged_address, piece.data, piece.bytes(), ACL_MEMCPY_HOST_TO_DEVICE);
    if (is_out_of_reach(piece)) {
      copy_now(next, piece.data, piece.bytes(), ACL_MEMCPY_DEVICE_TO_HOST);
    } else {
      piece.pack(next);
    }
    next += piece.bytes();
  }
  const Array& array = operand.array;
  if (operand.is_truth) normalise_truths(operand.staged_on_host, array.count);
  if (operand.widens)
    widen(array.element->reduced_as, operand.staged_on_host,
          array.count * array.element->reduced_units);
}

void copy_result(const Operand& operand, const Array& piece, const std::byte* result) {
  if (result == nullptr)
    return copy_now(piece.data, operand.staged_address, piece.bytes(), ACL_MEMCPY_DEVICE_TO_HOST);
  if (is_out_of_reach(piece))
    return copy_now(piece.data, result, piece.bytes(), ACL_MEMCPY_HOST_TO_DEVICE);
  if (!operand.parts) return piece.unpack(result);
  for (const ByteRange range : *operand.parts)
    std::memcpy(piece.data + range.offset, result + range.offset, range.bytes);
}

void write_from_buffer(Operand& operand) {
  Array& array = operand.array;
  if (operand.widens || operand.divisor != 1)
    divide_and_narrow(array.element->reduced_as, operand.staged_on_host,
                      array.count * array.element->reduced_units, operand.divisor);
  const std::byte* next = operand.staged_on_host;
  for (Array& piece : array.pieces()) {
    // If torch has moved the tensor, calls that were made before the move still use the old memory.
    const std::byte* const held = piece.is_held ? piece.data : nullptr;
    if (held != nullptr) copy_result(operand, piece, next);
    check_whole(piece);
    if (piece.data != held) copy_result(operand, piece, next);
    if (next != nullptr) next += piece.bytes();
  }
}

}  // namespace

StagingBuffer::StagingBuffer(size_t size) : bytes(size) {
  void* address = nullptr;
  call(the_library.aclrtMalloc, &address, bytes, ACL_MEM_MALLOC_HUGE_FIRST);
  device.reset(address);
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
  constexpr size_t kMostOlderBytes = size_t{32} << 20;
  if (buffers.empty()) return;
  // Only a large call evicts buffers by size, so a small call between two large calls does not free
  // the large buffers.
  const bool is_large = std::ranges::any_of(
      buffers, [](const StagingLease& each) { return each->bytes > size_t{1} << 20; });
  while (is_large && idle_bytes() > kMostOlderBytes) idle_.erase(idle_.begin());
  for (StagingLease& buffer : buffers) {
    if (idle_.size() == kMostIdle) idle_.erase(idle_.begin());
    buffer->idle_since = Clock::now();
    idle_.push_back(std::move(buffer));
  }
  buffers.clear();
}

size_t StagingPool::idle_bytes() const {
  size_t bytes = 0;
  for (const StagingLease& buffer : idle_) bytes += buffer->bytes;
  return bytes;
}

void StagingPool::trim() {
  while (has_surplus() && Clock::now() - idle_.front()->idle_since > std::chrono::seconds(1))
    idle_.erase(idle_.begin());
}

bool is_staged(const Operand& operand) {
  const Array& array = operand.array;
  if (!array || array.bytes() == 0 || array.is_npu_tensor()) return false;
  return !array.is_usable() || operand.must_stage || operand.widens || operand.divisor != 1 ||
         operand.is_truth || (!array.device && !backend().reaches_host_memory);
}

void stage(Operands operands, StagingPool& pool, std::vector<StagingLease>& buffers) {
  for (Operand& operand : operands) {
    const size_t bytes = staged_bytes(operand);
    if (bytes == 0) continue;
    StagingBuffer& buffer = *buffers.emplace_back(pool.take(bytes));
    const bool passes_host = is_staged(operand) && !is_copied_directly(operand);
    if (passes_host && !buffer.pinned) buffer.pinned = backend().allocate_pinned(buffer.bytes);
    const size_t queued_bytes = passes_host && buffer.pinned ? bytes : 0;
    buffer.upload_bytes = operand.is_read ? queued_bytes : 0;
    buffer.download_bytes = operand.is_written ? queued_bytes : 0;
    operand.staged_address = buffer.on_device();
    operand.staged_on_host = passes_host ? buffer.on_host() : nullptr;
    if (operand.is_read) read_into_buffer(operand);
  }
}

void queue_copies(std::span<const StagingLease> buffers, aclrtMemcpyKind kind, aclrtStream stream) {
  const bool is_upload = kind == ACL_MEMCPY_HOST_TO_DEVICE;
  for (const StagingLease& buffer : buffers) {
    const size_t bytes = is_upload ? buffer->upload_bytes : buffer->download_bytes;
    if (bytes == 0) continue;
    call(the_library.aclrtMemcpyAsync, is_upload ? buffer->on_device() : buffer->on_host(), bytes,
         is_upload ? buffer->on_host() : buffer->on_device(), bytes, kind, stream);
  }
}

void deliver(Operands operands) {
  for (Operand& operand : operands) {
    if (operand.is_written && operand.staged_address != nullptr && is_staged(operand))
      write_from_buffer(operand);
  }
}

}  // namespace hccl4py
