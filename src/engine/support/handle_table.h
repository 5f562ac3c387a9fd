// Handles that can be validated. A handle is a number, never an address, so a stale or made-up
// one is an error and not a crash. Looking one up takes no lock.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "support/error.h"
#include "support/process.h"

namespace hccl4py::engine {

enum class HandleKind : uint8_t { kCommunicator = 1, kStream, kEvent };

// T provides kHandleKind, and kNoun for messages.
template <class T>
class HandleTable {
  // Handle: fork depth (7 bits), kind (4), generation (32), index (20).
  static constexpr unsigned kIndexBits = 20;
  static constexpr unsigned kKindShift = 52;
  static constexpr unsigned kDepthShift = 56;
  static constexpr uint32_t kBlockSlots = 256;
  static constexpr uint64_t kOpen = uint64_t{1} << 31;

  struct alignas(64) Slot {
    // Generation (32 bits), kOpen, reference count. Any thread; acquire/release.
    std::atomic<uint64_t> state{0};
    // Written only while the slot is closed and has no reference.
    std::unique_ptr<T> object;
    HandleTable* table = nullptr;
    uint32_t index = 0;
  };

 public:
  // Keeps the object alive, even once its handle has been retired.
  class Ref {
   public:
    Ref() = default;
    Ref(const Ref& other) : slot_(other.slot_) {
      if (slot_ != nullptr) slot_->state.fetch_add(1, std::memory_order_relaxed);
    }
    Ref(Ref&& other) noexcept : slot_(std::exchange(other.slot_, nullptr)) {}
    Ref& operator=(Ref other) noexcept {
      std::swap(slot_, other.slot_);
      return *this;
    }
    ~Ref() {
      if (slot_ == nullptr) return;
      const uint64_t before = slot_->state.fetch_sub(1, std::memory_order_acq_rel);
      if (static_cast<uint32_t>(before) == 1) [[unlikely]]
        slot_->table->recycle(*slot_);
    }

    T& operator*() const { return *slot_->object; }
    T* operator->() const { return slot_->object.get(); }
    explicit operator bool() const { return slot_ != nullptr; }

    void* handle() const {
      const uint64_t generation = slot_->state.load(std::memory_order_relaxed) >> 32;
      return reinterpret_cast<void*>(slot_->table->prefix_ << kKindShift |
                                     generation << kIndexBits | slot_->index);
    }

    // Makes the handle stale. True for exactly one caller.
    bool retire() const {
      return (slot_->state.fetch_and(~kOpen, std::memory_order_acq_rel) & kOpen) != 0;
    }

   private:
    friend HandleTable;
    explicit Ref(Slot* slot) : slot_(slot) {}
    Slot* slot_ = nullptr;
  };

  static HandleTable& instance() { return per_process<HandleTable>(); }

  Ref insert(std::unique_ptr<T> object) {
    const std::lock_guard lock(mutex_);
    Slot& slot = take_free_slot();
    slot.object = std::move(object);
    slot.state.fetch_add((uint64_t{1} << 32) | kOpen | 1, std::memory_order_release);
    return Ref(&slot);
  }

  Ref at(const void* handle) {
    const auto bits = reinterpret_cast<uint64_t>(handle);
    const auto index = static_cast<uint32_t>(bits % (1U << kIndexBits));
    if (bits >> kKindShift == prefix_ && index < used_.load(std::memory_order_acquire)) {
      if (Ref ref = acquire(slot_at(index), static_cast<uint32_t>(bits >> kIndexBits))) return ref;
    }
    refuse(handle);
  }

  // Visits every object whose handle is live.
  template <class Visitor>
  void for_each(const Visitor& visit) {
    for (uint32_t index = 0; index < used_.load(std::memory_order_acquire); ++index) {
      Slot& slot = slot_at(index);
      const auto generation =
          static_cast<uint32_t>(slot.state.load(std::memory_order_relaxed) >> 32);
      if (const Ref ref = acquire(slot, generation)) visit(ref);
    }
  }

 private:
  Slot& slot_at(uint32_t index) { return (*blocks_[index / kBlockSlots])[index % kBlockSlots]; }

  static Ref acquire(Slot& slot, uint32_t generation) {
    uint64_t state = slot.state.load(std::memory_order_relaxed);
    while (state >> 32 == generation && (state & kOpen) != 0) {
      if (slot.state.compare_exchange_weak(state, state + 1, std::memory_order_acquire)) {
        return Ref(&slot);
      }
    }
    return {};
  }

  Slot& take_free_slot() {
    if (!free_.empty()) {
      Slot& slot = slot_at(free_.back());
      free_.pop_back();
      return slot;
    }
    const uint32_t index = used_.load(std::memory_order_relaxed);
    if (index >> kIndexBits != 0)
      fail(HCCL_E_MEMORY, "at most ", index, " ", T::kNoun, "s can exist");
    if (index % kBlockSlots == 0) {
      free_.reserve(index + kBlockSlots);  // So that recycle cannot throw.
      blocks_[index / kBlockSlots] = std::make_unique<Block>();
    }
    Slot& slot = slot_at(index);
    slot.table = this;
    slot.index = index;
    used_.store(index + 1, std::memory_order_release);
    return slot;
  }

  [[gnu::noinline]] void recycle(Slot& slot) {
    slot.object.reset();
    const std::lock_guard lock(mutex_);
    free_.push_back(slot.index);
  }

  [[noreturn]] void refuse(const void* handle) const {
    const auto bits = reinterpret_cast<uint64_t>(handle);
    const bool inherited = (bits >> kKindShift & 0xF) == static_cast<uint64_t>(T::kHandleKind) &&
                           bits >> kDepthShift < fork_depth();
    fail(ACL_ERROR_RT_INVALID_HANDLE, "the ", T::kNoun, " ", handle,
         inherited ? " belongs to the parent process and cannot be used after fork; make a new one"
                   : " is not valid: it has been destroyed, or was never created");
  }

  using Block = std::array<Slot, kBlockSlots>;

  const uint64_t prefix_ = (fork_depth() % 128) << 4 | static_cast<uint64_t>(T::kHandleKind);
  std::atomic<uint32_t> used_{0};  // Written under mutex_; its release publishes blocks_.
  std::array<std::unique_ptr<Block>, (1U << kIndexBits) / kBlockSlots> blocks_;
  std::mutex mutex_;
  std::vector<uint32_t> free_;
};

template <class T>
using Ref = typename HandleTable<T>::Ref;

}  // namespace hccl4py::engine
