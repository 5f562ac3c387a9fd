#include "diagnostics/journal_copy.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "support/memory_file.h"
#include "support/protocol.h"

namespace hccl4py::engine {
namespace {

// The state follows the program's name, which may have anything in it.
bool is_stopped(int32_t pid) {
  std::string facts;
  std::getline(std::ifstream(concat("/proc/", pid, "/stat")), facts, '\0');
  const size_t state = facts.rfind(')') + 2;
  return state < facts.size() && (facts[state] == 'T' || facts[state] == 't');
}

}  // namespace

std::optional<JournalCopy> JournalCopy::of(int32_t pid) {
  namespace fs = std::filesystem;
  const std::string descriptors = concat("/proc/", pid, "/fd");
  const std::string wanted = concat("/memfd:", kJournalName, " (deleted)");
  struct stat owner{};
  if (stat(descriptors.c_str(), &owner) != 0 || owner.st_uid != geteuid()) return std::nullopt;
  std::error_code gone;
  for (fs::directory_iterator entry(descriptors, gone), end; entry != end; entry.increment(gone)) {
    if (fs::read_symlink(entry->path(), gone) != wanted) continue;
    // A read-only descriptor is of another process's journal, which `pid` is copying.
    if ((fs::symlink_status(entry->path(), gone).permissions() & fs::perms::owner_write) ==
        fs::perms::none)
      continue;
    if (JournalCopy copy(pid, entry->path()); copy.renew()) return copy;
  }
  return std::nullopt;
}

bool JournalCopy::renew() {
  // The descriptor may have been closed, and its number given to anything else.
  struct stat status{};
  if (stat(path_.c_str(), &status) != 0 || !S_ISREG(status.st_mode) || status.st_nlink != 0)
    return false;
  const Descriptor file =
      Descriptor::try_open([&] { return open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK); });
  if (!file || pread(file.get(), head_.get(), sizeof(JournalHead), 0) != sizeof(JournalHead) ||
      head_->protocol != kProtocol)
    return false;
  slots_.resize((status_of(file).bytes - sizeof(JournalHead)) / sizeof(JournalSlot));
  return pread(file.get(), slots_.data(), slots_.size() * sizeof(JournalSlot),
               sizeof(JournalHead)) >= 0;
}

const JournalSlot* JournalCopy::wait_of(const RankIdentity& who) const {
  // A wait that the watchdog has not renewed is ignored: the process may be stopped, and may
  // already have what it waited for.
  const Instant oldest = Clock::now() - 1s - process_crowding().ranks_per_core * 4ms;
  const JournalSlot* found = nullptr;
  for (const JournalSlot& slot : slots_) {
    if (slot.wait_seen_at > oldest && slot.activity.who.is(who) &&
        (found == nullptr || std::pair(slot.activity.state, slot.has_failed) <
                                 std::pair(found->activity.state, found->has_failed)))
      found = &slot;
  }
  return found;
}

bool JournalCopy::is_in_call(const RankIdentity& who) const {
  return std::ranges::any_of(slots_, [&](const JournalSlot& slot) {
    return slot.is_open != 0 && slot.has_failed == 0 && slot.open_calls != 0 &&
           slot.activity.who.is(who);
  });
}

std::vector<Activity> JournalCopy::recent_calls(const RankIdentity& who) const {
  std::vector<Activity> calls;
  const Instant now = coarse_now();
  for (const CallRing& ring : head_->rings) {
    const uint64_t added = ring.added.load(std::memory_order_relaxed);
    for (uint64_t back = 1; back <= std::min<uint64_t>(added, CallRing::kEntries); ++back) {
      const CallRing::Entry& entry = ring.entries[(added - back) % CallRing::kEntries];
      const auto slot = std::ranges::find(
          slots_, entry.communicator.load(std::memory_order_relaxed), &JournalSlot::serial);
      if (slot == slots_.end() || !slot->activity.who.is(who)) continue;
      Activity& call = calls.emplace_back(slot->activity);
      std::ranges::copy(entry.call, call.call.begin());
      call.milliseconds = whole_milliseconds(now - entry.began.load(std::memory_order_relaxed));
    }
  }
  std::ranges::stable_sort(calls, {}, &Activity::milliseconds);
  return calls;
}

Activity JournalCopy::activity_of(const RankIdentity& who) const {
  const bool is_running = !is_stopped(pid_);
  if (const JournalSlot* const wait = wait_of(who); wait != nullptr && is_running)
    return wait->activity;
  const std::vector<Activity> calls = recent_calls(who);
  Activity activity = calls.empty() ? Activity{.who = who} : calls.front();
  activity.state = !is_running       ? Activity::kStopped
                   : is_in_call(who) ? Activity::kMoving
                                     : Activity::kIdle;
  const auto is_shrinking = [&](const JournalSlot& slot) {
    return slot.is_open != 0 && slot.is_shrinking != 0 && slot.activity.who.is(who);
  };
  if (is_running && std::ranges::any_of(slots_, is_shrinking))
    activity.state = Activity::kShrinking;
  activity.awaited_job_rank = kNoRank;
  return activity;
}

WaitChain follow_waits(const JournalSlot& start) {
  WaitChain chain;
  chain.add(start.activity);
  std::optional<JournalCopy> journal;
  for (const JournalSlot* wait = &start; wait != nullptr;) {
    const RankIdentity who = wait->awaited;
    if (who.is_local == 0 && wait->told != 0) {
      for (size_t i = 0; i < std::min<size_t>(wait->told, wait->onward.size()); ++i) {
        if (!chain.add(wait->onward[i])) break;
      }
      break;
    }
    journal = who.is_local != 0 ? JournalCopy::of(who.pid) : std::nullopt;
    // A pid from another namespace names some other process.
    const bool is_seen = journal && journal->process() == who.process;
    if (!chain.add(is_seen ? journal->activity_of(who) : Activity{.who = who})) break;
    wait = is_seen ? journal->wait_of(who) : nullptr;
  }
  return chain;
}

}  // namespace hccl4py::engine
