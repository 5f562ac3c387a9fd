// One process's trace file, which the engine writes, or on a chip the binding. The format is in
// docs/debugging.md. Files are kept, so a change needs a new version, and a reader for each.
//
// The file is mapped, so what has been recorded survives a crash.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <system_error>
#include <unordered_map>
#include <utility>

#include "standard_streams.h"
#include "text.h"

namespace hccl4py {

struct TraceRecord {
  static constexpr uint32_t kNobody = UINT32_MAX;
  enum Kind : uint8_t { kNone, kCollective, kTransfer, kLaunch, kSynchronise };
  enum Outcome : uint8_t { kUnfinished, kDone, kFailed };

  uint64_t begin_ns = 0;
  uint64_t end_ns = 0;  // Or when the call was last seen unfinished.
  uint64_t moving_ns = 0;
  uint64_t bytes = 0;
  uint32_t communicator = 0;  // These two are offsets in the text.
  uint32_t call = 0;
  uint32_t number = 0;
  uint32_t rank = kNobody;  // These three are ranks in the job.
  uint32_t peer = kNobody;
  uint32_t awaited = kNobody;
  Kind kind = kNone;
  Outcome outcome = kUnfinished;
  std::array<uint8_t, 6> reserved{};
};
static_assert(sizeof(TraceRecord) == 64 && std::endian::native == std::endian::little);

// Any thread may use it.
class TraceFile {
 public:
  // Empty if tracing is off.
  static std::string_view directory() { return variable("HCCL4PY_TRACE"); }

  // Throws std::system_error.
  explicit TraceFile(const std::filesystem::path& directory) {
    fill_standard_streams();
    std::filesystem::create_directories(directory);
    const std::string suffix = ".hccl4py-trace";
    std::string path = directory / (std::to_string(getpid()) + "-XXXXXX" + suffix);
    const int file = mkostemps(path.data(), static_cast<int>(suffix.size()), O_CLOEXEC);
    if (file < 0) throw std::system_error(errno, std::generic_category());
    // A full disk is an error now, and not a bus error later.
    int failure = posix_fallocate(file, 0, sizeof(Contents));
    void* const address =
        mmap(nullptr, sizeof(Contents), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (address == MAP_FAILED && failure == 0) failure = errno;
    close(file);
    if (address != MAP_FAILED) contents_.reset(static_cast<Contents*>(address));
    if (failure != 0) {
      unlink(path.c_str());
      throw std::system_error(failure, std::generic_category());
    }
    contents_->header = {};
  }

  // Since 1970, at the pace of the steady clock.
  uint64_t now_ns() const { return nanoseconds<std::chrono::steady_clock>() + epoch_ns_; }

  // Returns the entry's offset in the text; once the text is full, the offset of an empty entry.
  uint32_t intern(const std::string& entry, size_t spare_bytes = 0) {
    const std::lock_guard lock(mutex_);
    if (const auto known = offsets_.find(entry); known != offsets_.end()) return known->second;
    if (entry.size() + spare_bytes >= kTextBytes - text_used_) return 0;
    entry.copy(&contents_->text[text_used_], entry.size());
    return offsets_[entry] =
               std::exchange(text_used_, text_used_ + static_cast<uint32_t>(entry.size()) + 1);
  }

  uint32_t intern_communicator(const std::string& name, const std::string& identity,
                               std::span<const uint32_t> job_ranks) {
    std::string entry = name + '\0' + identity + '\0';
    for (const uint32_t rank : job_ranks) entry += std::to_string(rank) + ' ';
    return intern(entry, 4096);  // The names of calls are few, and must always fit.
  }

  // Returns the record's place, which rewrite() takes.
  uint64_t add(const TraceRecord& record) {
    const std::lock_guard lock(mutex_);
    contents_->records[contents_->header.added % kRecords] = record;
    std::atomic_signal_fence(std::memory_order_release);  // The process may be killed here.
    return contents_->header.added++;
  }

  void rewrite(uint64_t place, const TraceRecord& record) {
    const std::lock_guard lock(mutex_);
    if (contents_->header.added - place <= kRecords) contents_->records[place % kRecords] = record;
  }

 private:
  static constexpr uint32_t kTextBytes = 256 * 1024;
  static constexpr uint32_t kRecords = 32 * 1024;

  struct Header {
    std::array<char, 16> magic{"hccl4py-trace"};
    uint32_t version = 1;
    uint32_t record_bytes = sizeof(TraceRecord);
    uint32_t text_bytes = kTextBytes;
    uint32_t capacity = kRecords;
    uint64_t added = 0;
    int32_t pid = getpid();
    std::array<uint8_t, 20> reserved{};
  };
  static_assert(sizeof(Header) == 64);
  struct Contents {
    Header header;
    std::array<char, kTextBytes> text;
    std::array<TraceRecord, kRecords> records;
  };
  struct Unmap {
    void operator()(Contents* contents) const { munmap(contents, sizeof(Contents)); }
  };

  template <class Clock>
  static uint64_t nanoseconds() {
    return static_cast<uint64_t>(std::chrono::nanoseconds(Clock::now().time_since_epoch()).count());
  }

  const uint64_t epoch_ns_ =
      nanoseconds<std::chrono::system_clock>() - nanoseconds<std::chrono::steady_clock>();
  std::mutex mutex_;  // Guards the rest.
  std::unique_ptr<Contents, Unmap> contents_;
  uint32_t text_used_ = 4;  // The empty entry, long enough to be read as a communicator's.
  std::unordered_map<std::string, uint32_t> offsets_;
};

}  // namespace hccl4py
