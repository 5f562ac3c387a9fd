// The memory behind aclrtMalloc and aclrtMallocHost.
//
// The heap is one sparse file per process, mapped in arenas that double in size. A peer can map the
// same arenas, and then reads a buffer where it lies. Arenas are never unmapped, so a late read of
// a freed buffer is harmless. In rehearsal, device addresses point into an unreadable shadow of the
// arena, so host code that touches them crashes as it would on a chip. A rehearsed device has a
// chip's worth of memory, so its pages are *committed* only as they are first used.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "support/memory_file.h"

namespace hccl4py::engine {

enum class MemoryKind : uint8_t { kDevice, kPinned };

class Heap {
 public:
  static constexpr size_t kArenas = 16;
  static constexpr uint64_t arena_bytes(size_t arena) { return 64 * kMiB << arena; }
  static constexpr uint64_t arena_offset(size_t arena) {
    return arena_bytes(arena) - arena_bytes(0);
  }
  static constexpr size_t arena_at(uint64_t offset) {
    return static_cast<size_t>(std::bit_width(offset / arena_bytes(0) + 1)) - 1;
  }

  struct Allocation {
    uintptr_t address;  // As the program knows it.
    std::byte* data;    // As the engine reaches it.
    uint64_t offset;
    size_t bytes;
    MemoryKind kind;
    int32_t device;

    // `begin` lies in this allocation. Fails unless the whole range does.
    void check_holds(const char* argument, const void* begin, size_t length) const;
  };

  Heap();
  static Heap& instance() { return per_process<Heap>(); }

  void* allocate(size_t bytes, MemoryKind kind, int32_t device);
  void release(const Allocation& allocation);
  // Comes before each use of a range, in rehearsal. New memory gets its first contents here.
  void commit(const Allocation& allocation, size_t offset, size_t bytes);
  // What has been allocated on a device, in rehearsal.
  uint64_t bytes_on(int32_t device);

  // The allocation that holds this address.
  std::optional<Allocation> find(const void* address);
  // Fails unless one allocation holds the whole range.
  void check_allocated(const char* argument, const void* address, size_t bytes);
  // Whether this is one of rehearsal's unreadable addresses, allocated or not.
  bool is_shadow(const void* address);

  // Where a range of readable memory lies in the file, if it does. Takes no lock.
  std::optional<uint64_t> offset_of(const std::byte* data, size_t bytes) const {
    for (uint32_t left = mapped_.load(std::memory_order_acquire); left != 0; left &= left - 1) {
      const auto arena = static_cast<size_t>(std::countr_zero(left));
      const uint64_t inside = reinterpret_cast<uintptr_t>(data) -
                              reinterpret_cast<uintptr_t>(arenas_[arena].memory.data());
      if (inside < arena_bytes(arena) && bytes <= arena_bytes(arena) - inside) {
        return arena_offset(arena) + inside;
      }
    }
    return std::nullopt;
  }

  // Null if the arena is not mapped. Takes no lock.
  const std::byte* arena_data(size_t arena) const {
    const bool is_mapped = (mapped_.load(std::memory_order_acquire) >> arena & 1) != 0;
    return is_mapped ? arenas_[arena].memory.data() : nullptr;
  }

  // Valid, and constant, once anything has been allocated.
  const Descriptor& file() const { return file_; }

 private:
  struct Arena {
    Mapping memory;
    Mapping shadow;
  };

  void copy_for_child();
  void replace_in_child();
  void add_arena(size_t least_bytes);
  uint64_t take(size_t bytes);
  void give_back(uint64_t offset, uint64_t bytes);

  std::mutex mutex_;
  Descriptor file_;
  std::array<Arena, kArenas> arenas_;
  std::atomic<uint32_t> mapped_{0};  // A bit per arena. Set under mutex_; its release publishes it.
  std::map<uintptr_t, Allocation> allocations_;
  std::map<uintptr_t, std::vector<bool>> committed_;  // By allocation, for each of its blocks.
  std::map<int32_t, uint64_t> device_bytes_;
  std::map<uint64_t, uint64_t> gaps_;                     // Offset to bytes.
  std::set<std::pair<uint64_t, uint64_t>> gaps_by_size_;  // Bytes, offset.
  ForkHook fork_hook_{[this] { replace_in_child(); }};
};

}  // namespace hccl4py::engine
