// Shared memory with no name: it lives exactly as long as someone maps it or holds it open.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "support/process.h"

namespace hccl4py::engine {

inline constexpr size_t kKiB = 1024;
inline constexpr size_t kMiB = 1024 * kKiB;
inline constexpr size_t kCacheLine = 64;

constexpr size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }
constexpr size_t round_down(size_t value, size_t unit) { return value / unit * unit; }

size_t page_bytes();

// Fails with MEMORY unless `bytes` are available. The kernel would not refuse, but kill some
// process later.
void check_available(uint64_t bytes);

Descriptor create_memory_file(const char* name);

struct FileStatus {
  uint64_t inode;
  uint64_t bytes;
};
FileStatus status_of(const Descriptor& file);

// Backs a range with pages, growing the file if need be. A refusal is an error here and now,
// where touching an unbacked page later would be a bus error.
void reserve_pages(const Descriptor& file, uint64_t offset, uint64_t bytes);
void release_pages(const Descriptor& file, uint64_t offset, uint64_t bytes);

class Mapping {
 public:
  Mapping() = default;
  Mapping(const Descriptor& file, uint64_t offset, size_t bytes, int protection);
  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), bytes_(std::exchange(other.bytes_, 0)) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping();

  std::byte* data() const { return data_; }
  size_t size() const { return bytes_; }

 private:
  std::byte* data_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace hccl4py::engine
