// Reading the journals of this machine's processes.
#pragma once

#include <filesystem>

#include "diagnostics/journal.h"

namespace hccl4py::engine {

class JournalCopy {
 public:
  // None if the process has no journal, is another user's, or has another version of the engine.
  static std::optional<JournalCopy> of(int32_t pid);
  // Copies the journal again. False if the journal has gone.
  bool renew();

  int32_t pid() const { return pid_; }
  const Digest& process() const { return head_->process; }
  std::span<const JournalSlot> slots() const { return slots_; }

  // These are of one rank, since a process may have several.
  // The communicator in which the rank waits, or null.
  const JournalSlot* wait_of(const RankIdentity& who) const;
  bool is_in_call(const RankIdentity& who) const;
  // The latest first.
  std::vector<Activity> recent_calls(const RankIdentity& who) const;
  Activity activity_of(const RankIdentity& who) const;

 private:
  JournalCopy(int32_t pid, std::filesystem::path path) : pid_(pid), path_(std::move(path)) {}

  int32_t pid_;
  std::filesystem::path path_;
  std::unique_ptr<JournalHead> head_ = std::make_unique<JournalHead>();
  std::vector<JournalSlot> slots_;
};

// `start` has a wait.
WaitChain follow_waits(const JournalSlot& start);

}  // namespace hccl4py::engine
