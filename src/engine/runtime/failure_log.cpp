#include "runtime/failure_log.h"

#include <algorithm>

namespace hccl4py::engine {

std::optional<Error> FailureLog::final_failure(bool only_if_seen) {
  if (!is_final_.load(std::memory_order_relaxed)) return std::nullopt;
  const std::lock_guard lock(mutex_);
  if (entries_.empty() || (only_if_seen && !entries_.front().error.reported())) return std::nullopt;
  return entries_.front().error;
}

void FailureLog::note(uint64_t queuing_thread, uint64_t position, const Error& error,
                      bool is_news) {
  const std::lock_guard lock(mutex_);
  const Entry fresh{queuing_thread, position, error, is_news, true};
  const auto old = std::ranges::find(entries_, queuing_thread, &Entry::queuing_thread);
  if (old == entries_.end()) {
    entries_.push_back(fresh);
  } else {
    *old = old->is_news ? Entry{queuing_thread, position, old->error, true, true} : fresh;
  }
  is_empty_.store(false, std::memory_order_relaxed);
}

FailureLog::Entry* FailureLog::find(uint64_t thread, bool includes_own) {
  Entry* news = nullptr;
  for (Entry& entry : entries_) {
    if (entry.queuing_thread == thread && (includes_own || entry.awaits_event)) return &entry;
    if (news == nullptr && (entry.is_news || is_final_.load(std::memory_order_relaxed)))
      news = &entry;
  }
  return news;
}

std::optional<Error> FailureLog::peek(uint64_t thread) {
  const std::lock_guard lock(mutex_);
  const Entry* const entry = find(thread, true);
  return entry != nullptr ? std::optional(entry->error) : std::nullopt;
}

std::optional<Error> FailureLog::take_for_synchronise(uint64_t thread) {
  const std::lock_guard lock(mutex_);
  Entry* const entry = find(thread, true);
  if (entry == nullptr) return std::nullopt;
  entry->is_news = false;
  Error error = entry->error;
  if (!is_final_.load(std::memory_order_relaxed)) erase(thread);
  return error;
}

std::optional<Error> FailureLog::take_for_event(uint64_t recording_thread) {
  if (is_empty()) return std::nullopt;
  const std::lock_guard lock(mutex_);
  Entry* const entry = find(recording_thread, false);
  if (entry == nullptr) return std::nullopt;
  if (entry->queuing_thread == recording_thread) entry->awaits_event = false;
  return entry->error;
}

void FailureLog::mark_seen(uint64_t position) {
  const std::lock_guard lock(mutex_);
  for (Entry& entry : entries_) entry.is_news &= entry.position > position;
}

void FailureLog::forget(uint64_t thread) {
  const std::lock_guard lock(mutex_);
  erase(thread);
}

void FailureLog::erase(uint64_t thread) {
  std::erase_if(entries_, [&](const Entry& entry) { return entry.queuing_thread == thread; });
  is_empty_.store(entries_.empty(), std::memory_order_relaxed);
}

}  // namespace hccl4py::engine
