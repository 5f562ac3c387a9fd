#include "comm/request.h"

#include <algorithm>
#include <cstring>

namespace hccl4py {
namespace {

std::vector<ByteRange> written_ranges(const Operand& operand) {
  return operand.written_parts.value_or(std::vector{ByteRange{0, operand.array.bytes()}});
}

void divide_on_device(const Operand& operand) {
  const size_t bytes = operand.array.bytes();
  std::vector<std::byte> copy(bytes);
  copy_now(copy.data(), operand.array.data, bytes, ACL_MEMCPY_DEVICE_TO_HOST);
  divide(*operand.array.element, copy.data(), bytes, operand.divisor);
  copy_now(operand.array.data, copy.data(), bytes, ACL_MEMCPY_HOST_TO_DEVICE);
}

// The staged outputs that overlap `input`, the newest first, up to one that holds all of it.
std::vector<const Operand*> writers_of(const Operand& input, const Jobs& unfinished) {
  std::vector<const Operand*> writers;
  for (auto job = unfinished.rbegin(); job != unfinished.rend(); ++job) {
    for (const Operand& earlier : (*job)->operands) {
      if (!earlier.is_written || !earlier.staging || !earlier.overlaps(input)) continue;
      writers.push_back(&earlier);
      const Array& whole = earlier.array;
      if (!earlier.written_parts && whole.data <= input.array.data &&
          input.array.data + input.array.bytes() <= whole.data + whole.bytes())
        return writers;
    }
  }
  return writers;
}

}  // namespace

void Staging::prepare(std::span<Operand> operands, StagingPool& pool, const Jobs& unfinished) {
  for (Operand& operand : operands) {
    if (!operand.array || operand.array.device || operand.array.bytes() == 0) continue;
    const size_t bytes = operand.array.bytes();
    operand.staging = buffers.emplace_back(pool.take(bytes));
    operand.address = operand.staging->on_device();
    if (operand.is_written)
      downloads_.push_back(
          {operand.staging->on_host(), operand.address, bytes, ACL_MEMCPY_DEVICE_TO_HOST});
    if (!operand.is_read) continue;
    std::memcpy(operand.staging->on_host(), operand.array.data, bytes);
    uploads_.push_back(
        {operand.address, operand.staging->on_host(), bytes, ACL_MEMCPY_HOST_TO_DEVICE});
    for (auto writers = writers_of(operand, unfinished); !writers.empty(); writers.pop_back())
      forward(*writers.back(), operand);
  }
}

void Staging::forward(const Operand& earlier, const Operand& later) {
  buffers.push_back(earlier.staging);
  for (const ByteRange range : written_ranges(earlier)) {
    const std::byte* const begin = std::max(earlier.array.data + range.offset, later.array.data);
    const std::byte* const end = std::min(earlier.array.data + range.offset + range.bytes,
                                          later.array.data + later.array.bytes());
    if (begin >= end) continue;
    uploads_.push_back({later.address + (begin - later.array.data),
                        earlier.address + (begin - earlier.array.data),
                        static_cast<size_t>(end - begin), ACL_MEMCPY_DEVICE_TO_DEVICE});
  }
}

void Staging::queue(const std::vector<Copy>& copies, aclrtStream stream) {
  for (const Copy& copy : copies)
    call(the_library.aclrtMemcpyAsync, copy.to, copy.bytes, copy.from, copy.bytes, copy.kind,
         stream);
}

void deliver(const Operand& operand) {
  if (!operand.is_written || operand.array.bytes() == 0) return;
  if (operand.staging) {
    for (const ByteRange range : written_ranges(operand)) {
      std::memcpy(operand.array.data + range.offset, operand.staging->on_host() + range.offset,
                  range.bytes);
    }
  }
  if (operand.divisor == 1) return;
  if (operand.array.device && the_library.needs_device_memory) return divide_on_device(operand);
  divide(*operand.array.element, operand.array.data, operand.array.bytes(), operand.divisor);
}

}  // namespace hccl4py
