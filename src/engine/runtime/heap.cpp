#include "runtime/heap.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "chip/chip.h"
#include "support/error.h"

namespace hccl4py::engine {
namespace {

constexpr size_t kGranule = 512;
constexpr size_t kCommittedBlockBytes = 64 * kKiB;
// On a chip, new memory holds anything. Zeros, or what was freed there, would hide a missing copy.
constexpr int kFirstContents = 0xFF;

// Whole pages and their addresses, while this thread forks.
thread_local std::vector<std::pair<std::byte*, std::vector<std::byte>>> copies_for_child;

}  // namespace

// This handler is registered after ForkHook's handler, and so runs before the fork lock is taken.
Heap::Heap() {
  [[maybe_unused]] static const int registered = [] {
    fork_depth();
    return pthread_atfork([] { instance().copy_for_child(); }, [] { copies_for_child.clear(); },
                          nullptr);
  }();
}

void* Heap::allocate(size_t bytes, MemoryKind kind, int32_t device) {
  if (bytes > arena_bytes(kArenas - 1)) {
    fail(HCCL_E_MEMORY, "cannot allocate ", bytes, " bytes: the limit is ",
         arena_bytes(kArenas - 1));
  }
  const bool is_on_chip = kind == MemoryKind::kDevice && rehearsing();
  if (!is_on_chip) check_available(bytes);
  const size_t padded = round_up(bytes, kGranule);
  const std::lock_guard lock(mutex_);
  if (is_on_chip && device_bytes_[device] + padded > device_memory_bytes()) {
    fail(HCCL_E_MEMORY, "device ", device, " is out of memory: ", bytes,
         " bytes were asked for, and ", device_bytes_[device], " of its ", device_memory_bytes(),
         " are in use (HCCL4PY_DEVICE_MEMORY)");
  }
  const uint64_t offset = take(padded);
  try {
    if (!is_on_chip) reserve_pages(file_, offset, padded);
  } catch (const Error&) {
    give_back(offset, padded);
    throw;
  }
  const Arena& arena = arenas_[arena_at(offset)];
  const uint64_t inside = offset - arena_offset(arena_at(offset));
  std::byte* const visible = (is_on_chip ? arena.shadow : arena.memory).data() + inside;
  const auto address = reinterpret_cast<uintptr_t>(visible);
  if (is_on_chip) {
    device_bytes_[device] += padded;
    committed_[address].resize(round_up(bytes, kCommittedBlockBytes) / kCommittedBlockBytes);
  } else if (rehearsing()) {
    std::memset(visible, kFirstContents, bytes);
  }
  allocations_[address] = {address, arena.memory.data() + inside, offset, bytes, kind, device};
  return visible;
}

void Heap::release(const Allocation& allocation) {
  const size_t padded = round_up(allocation.bytes, kGranule);
  const std::lock_guard lock(mutex_);
  if (committed_.erase(allocation.address) != 0) device_bytes_[allocation.device] -= padded;
  if (allocations_.erase(allocation.address) != 0) give_back(allocation.offset, padded);
}

void Heap::commit(const Allocation& allocation, size_t offset, size_t bytes) {
  const std::lock_guard lock(mutex_);
  const auto found = committed_.find(allocation.address);
  if (found == committed_.end()) return;
  const auto blocks = found->second.begin();
  const auto block_at = [&](size_t place) {
    return blocks + static_cast<ptrdiff_t>(place / kCommittedBlockBytes);
  };
  const auto end = block_at(offset + bytes - 1) + 1;
  for (auto first = std::find(block_at(offset), end, false); first != end;
       first = std::find(first, end, false)) {
    const auto last = std::find(first, end, true);
    const size_t from = (first - blocks) * kCommittedBlockBytes;
    const size_t length = std::min((last - blocks) * kCommittedBlockBytes, allocation.bytes) - from;
    check_available(length);
    reserve_pages(file_, allocation.offset + from, length);
    std::memset(allocation.data + from, kFirstContents, length);
    std::fill(first, last, true);
  }
}

uint64_t Heap::bytes_on(int32_t device) {
  const std::lock_guard lock(mutex_);
  return device_bytes_[device];
}

std::optional<Heap::Allocation> Heap::find(const void* address) {
  const auto wanted = reinterpret_cast<uintptr_t>(address);
  const std::lock_guard lock(mutex_);
  const auto after = allocations_.upper_bound(wanted);
  if (after == allocations_.begin()) return std::nullopt;
  const Allocation& allocation = std::prev(after)->second;
  return wanted - allocation.address < allocation.bytes ? std::optional(allocation) : std::nullopt;
}

void Heap::check_allocated(const char* argument, const void* address, size_t bytes) {
  const auto allocation = find(address);
  if (!allocation) fail(HCCL_E_PARA, argument, " (", address, ") is memory that is not allocated");
  allocation->check_holds(argument, address, bytes);
}

void Heap::Allocation::check_holds(const char* argument, const void* begin, size_t length) const {
  const size_t room = address + bytes - reinterpret_cast<uintptr_t>(begin);
  if (length > room) {
    fail(HCCL_E_PARA, argument, " runs past its allocation: the call needs ", length,
         " bytes, and only ", room, " follow the address");
  }
}

bool Heap::is_shadow(const void* address) {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(arenas_, [&](const Arena& arena) {
    const auto base = reinterpret_cast<uintptr_t>(arena.shadow.data());
    return reinterpret_cast<uintptr_t>(address) - base < arena.shadow.size();
  });
}

// A child cannot go on mapping the file. Even a private mapping would show the parent's later
// writes, and zeros once the parent has freed the memory. So the child gets copies, of as much as a
// fork can afford, and the rest is unreadable there.
void Heap::copy_for_child() {
  size_t room = 64 * kMiB;
  const std::lock_guard lock(mutex_);
  const std::byte* copied_end = nullptr;  // Small allocations share pages.
  for (const auto& [address, allocation] : allocations_) {
    std::byte* first = allocation.data - allocation.offset % page_bytes();
    std::byte* const end =
        first + round_up(allocation.data + allocation.bytes - first, page_bytes());
    if (first + page_bytes() == copied_end) first += page_bytes();
    const auto bytes = static_cast<size_t>(end - first);
    if (bytes == 0 || bytes > room || (allocation.kind == MemoryKind::kDevice && rehearsing()))
      continue;
    try {
      copies_for_child.emplace_back(first, std::vector(first, end));
    } catch (const std::bad_alloc&) {
      return;
    }
    room -= bytes;
    copied_end = end;
  }
}

void Heap::replace_in_child() {
  for (size_t arena = 0; arena < kArenas; ++arena) {
    if (arena_data(arena) == nullptr) continue;
    for (const Mapping* mapping : {&arenas_[arena].memory, &arenas_[arena].shadow}) {
      if (mapping->data() != nullptr &&
          mmap(mapping->data(), mapping->size(), PROT_NONE,
               MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0) == MAP_FAILED)
        mprotect(mapping->data(), mapping->size(), PROT_NONE);
    }
  }
  for (const auto& [first, copy] : std::exchange(copies_for_child, {})) {
    if (mmap(first, copy.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED,
             -1, 0) != MAP_FAILED)
      std::ranges::copy(copy, first);
  }
}

void Heap::add_arena(size_t least_bytes) {
  if (!file_) file_ = create_memory_file("hccl4py-heap");
  for (size_t arena = 0; arena < kArenas; ++arena) {
    if (arenas_[arena].memory.data() != nullptr || arena_bytes(arena) < least_bytes) continue;
    const auto map = [&](int protection) {
      return Mapping(file_, arena_offset(arena), arena_bytes(arena), protection);
    };
    arenas_[arena] = {map(PROT_READ | PROT_WRITE), rehearsing() ? map(PROT_NONE) : Mapping()};
    mapped_.fetch_or(1U << arena, std::memory_order_release);
    give_back(arena_offset(arena), arena_bytes(arena));
    return;
  }
  fail(HCCL_E_MEMORY, "cannot allocate ", least_bytes, " bytes: every arena is full");
}

// Best fit.
uint64_t Heap::take(size_t bytes) {
  if (gaps_by_size_.lower_bound({bytes, 0}) == gaps_by_size_.end()) add_arena(bytes);
  const auto [gap_bytes, offset] = *gaps_by_size_.lower_bound({bytes, 0});
  gaps_by_size_.erase({gap_bytes, offset});
  gaps_.erase(offset);
  if (gap_bytes > bytes) {
    gaps_[offset + bytes] = gap_bytes - bytes;
    gaps_by_size_.emplace(gap_bytes - bytes, offset + bytes);
  }
  return offset;
}

// Merges the range with its neighbours in the arena, and returns whole free pages to the system.
void Heap::give_back(uint64_t offset, uint64_t bytes) {
  uint64_t begin = offset;
  uint64_t end = offset + bytes;
  const auto absorb = [&](auto gap) {
    const auto [gap_offset, gap_bytes] = *gap;
    if (arena_at(gap_offset) != arena_at(offset)) return;
    if (gap_offset != end && gap_offset + gap_bytes != begin) return;
    begin = std::min(begin, gap_offset);
    end = std::max(end, gap_offset + gap_bytes);
    gaps_by_size_.erase({gap_bytes, gap_offset});
    gaps_.erase(gap);
  };
  if (const auto next = gaps_.lower_bound(offset); next != gaps_.end()) absorb(next);
  if (const auto next = gaps_.lower_bound(offset); next != gaps_.begin()) absorb(std::prev(next));
  gaps_[begin] = end - begin;
  gaps_by_size_.emplace(end - begin, begin);

  const size_t page = page_bytes();
  const uint64_t first = std::max(round_up(begin, page), round_down(offset, page));
  const uint64_t last = std::min(round_down(end, page), round_up(offset + bytes, page));
  if (first < last) release_pages(file_, first, last - first);
}

}  // namespace hccl4py::engine
