// Memory for the payloads of messages between machines. Not thread-safe.
#pragma once

#include <cstddef>
#include <cstring>
#include <memory>
#include <span>
#include <vector>

namespace hccl4py::engine {

inline constexpr size_t kLargestMessageBytes = size_t{512} * 1024;

// Reuses large buffers, newest first, so that they stay in the cache. The pool must outlive its
// buffers.
class BufferPool {
 public:
  class Buffer {
   public:
    Buffer() = default;
    std::span<std::byte> bytes() const { return {memory_.get(), size_}; }

   private:
    friend class BufferPool;
    struct GiveBack {
      BufferPool* pool;  // Null for a small buffer.
      void operator()(std::byte* memory) const {
        std::unique_ptr<std::byte[]> owned(memory);
        if (pool != nullptr && pool->spare_.size() < kMostSpare)
          pool->spare_.push_back(std::move(owned));
      }
    };

    Buffer(std::unique_ptr<std::byte[]> memory, size_t size, BufferPool* pool)
        : memory_(memory.release(), {pool}), size_(size) {}

    std::unique_ptr<std::byte, GiveBack> memory_;
    size_t size_ = 0;
  };

  BufferPool() { spare_.reserve(kMostSpare); }  // So that giving back cannot throw.

  // At most kLargestMessageBytes, uninitialised.
  Buffer take(size_t size) {
    if (size == 0) return {};
    if (size < kLeastPooledBytes)
      return {std::make_unique_for_overwrite<std::byte[]>(size), size, nullptr};
    if (spare_.empty())
      return {std::make_unique_for_overwrite<std::byte[]>(kLargestMessageBytes), size, this};
    Buffer buffer(std::move(spare_.back()), size, this);
    spare_.pop_back();
    return buffer;
  }

  Buffer copy(std::span<const std::byte> bytes) {
    Buffer buffer = take(bytes.size());
    if (!bytes.empty()) std::memcpy(buffer.bytes().data(), bytes.data(), bytes.size());
    return buffer;
  }

 private:
  static constexpr size_t kLeastPooledBytes = size_t{64} * 1024;
  static constexpr size_t kMostSpare = 16;

  std::vector<std::unique_ptr<std::byte[]>> spare_;
};

using Buffer = BufferPool::Buffer;

}  // namespace hccl4py::engine
