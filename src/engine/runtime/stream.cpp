#include "runtime/stream.h"

#include <algorithm>

#include "runtime/background.h"
#include "runtime/chip.h"
#include "support/memory_file.h"

namespace hccl4py {
namespace {

// Queuing must return within microseconds, and a pass must leave room for deadlines and aborts.
constexpr size_t kQueuingBytes = 64 * kKiB;
constexpr size_t kPassBytes = 4 * kMiB;

uint64_t next_identity() {
  static std::atomic<uint64_t> last{0};
  return last.fetch_add(1, std::memory_order_relaxed) + 1;
}

// Unlike a pthread_t, never reused.
uint64_t this_thread() {
  thread_local uint64_t identity = 0;
  if (identity == 0) [[unlikely]]
    identity = next_identity();
  return identity;
}

Error aborted() {
  return {ACL_ERROR_RT_STREAM_ABORT, "the stream was aborted, and its queued work was dropped"};
}

}  // namespace

Stream::Stream(int32_t device) : device_(device), identity_(next_identity()) {}

Stream::~Stream() { drop_all(aborted()); }

void Stream::enqueue(std::unique_ptr<Task> task, std::span<const Use> uses) {
  if (has_failures_.load(std::memory_order_relaxed) &&
      stop_on_failure_.load(std::memory_order_relaxed)) [[unlikely]] {
    const std::lock_guard lock(mutex_);
    if (!failures_.empty() && failures_.front().error.reported()) {
      throw Error(failures_.front().error);
    }
  }
  task->queuing_thread_ = this_thread();
  crowded_.store(task->is_crowded(), std::memory_order_relaxed);
  uint64_t position = 0;
  bool is_head = false;
  {
    const std::lock_guard lock(queue_lock_);
    position = queued_.load(std::memory_order_relaxed) + 1;
    task->on_queued(position);
    queued_.store(position);
    is_head = tail_ == nullptr;
    Task* const added = task.release();
    if (is_head) {
      dormant_.store(false, std::memory_order_relaxed);
      head_.store(added, std::memory_order_release);
    } else {
      tail_->next_ = added;
    }
    tail_ = added;
  }
  if (!uses.empty()) Hazards::instance().record(uses, identity_, position);
  advance(kQueuingBytes);
  Background::instance().nudge(!has_reached(position));
}

Progress Stream::advance() { return advance(kPassBytes); }

void Stream::poke() { advance(kPassBytes / 4); }

Progress Stream::advance(size_t budget_bytes) {
  const std::unique_lock driver(driver_lock_, std::try_to_lock);
  Progress overall = Progress::kStalled;
  if (!driver) return overall;
  while (Task* const task = head_.load(std::memory_order_acquire)) {
    Progress progress = Progress::kDone;
    try {
      if (has_failures_.load(std::memory_order_relaxed)) [[unlikely]]
        drop_if_stopped(*task);
      progress = task->advance(budget_bytes);
      if (progress == Progress::kDone) finish_head();
    } catch (const std::exception&) {
      progress = Progress::kDone;
      fail_head(current_error());
    }
    if (progress != Progress::kStalled) overall = Progress::kMoved;
    // Every task costs something, so that a long queue of tiny ones ends the pass too.
    constexpr size_t kTaskBytes = 4 * kKiB;
    if (progress != Progress::kDone || budget_bytes <= kTaskBytes) break;
    budget_bytes -= kTaskBytes;
  }
  if (overall == Progress::kMoved) wake_sleepers();
  return overall;
}

template <class Action>
void Stream::drive_head(const Action& action) {
  const std::unique_lock driver(driver_lock_, std::try_to_lock);
  Task* const task = driver ? head_.load(std::memory_order_acquire) : nullptr;
  if (task == nullptr) return;
  try {
    action(*task);
  } catch (const std::exception&) {
    fail_head(current_error());
    wake_sleepers();
  }
}

void Stream::patrol(Instant now) {
  drive_head([&](Task& task) { task.patrol(now); });
}

void Stream::before_nap(Nap& nap) {
  drive_head([&](Task& task) { task.before_nap(nap); });
}

void Stream::finish_head() {
  const std::unique_ptr<Task> task(head_.load(std::memory_order_relaxed));
  const std::lock_guard lock(queue_lock_);
  head_.store(task->next_, std::memory_order_release);
  if (task->next_ == nullptr) tail_ = nullptr;
  finished_.store(finished_.load(std::memory_order_relaxed) + 1, std::memory_order_release);
}

void Stream::fail_head(const Error& error) {
  note_failure(head_.load(std::memory_order_relaxed)->queuing_thread_, error);
  finish_head();
}

void Stream::drop_if_stopped(Task& task) {
  std::unique_lock lock(mutex_);
  if (failures_.empty() || !stop_on_failure_.load(std::memory_order_relaxed)) return;
  const Error first = failures_.front().error;
  lock.unlock();
  task.cancel(first);
  throw Error(first);
}

void Stream::drop_all(const Error& reason) {
  while (Task* const task = head_.load(std::memory_order_acquire)) {
    task->cancel(reason);
    note_failure(task->queuing_thread_, reason);
    finish_head();
  }
}

void Stream::abort() {
  const Error reason = aborted();
  // Only those who queued the dropped work, or are waiting now, need to hear of this.
  reason.mark_reported();
  {
    const std::lock_guard driver(driver_lock_);
    if (is_idle()) return;
    aborts_.fetch_add(1, std::memory_order_relaxed);
    drop_all(reason);
  }
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(failures_, [](const Failure& f) { return f.queuing_thread == this_thread(); });
    failure_since_event_.reset();
  }
  if (rehearsing()) Hazards::instance().learn({{identity_, queued()}});
  wake_sleepers();
  Background::instance().nudge(false);
}

void Stream::note_failure(uint64_t queuing_thread, const Error& error) {
  const std::lock_guard lock(mutex_);
  if (std::ranges::count(failures_, queuing_thread, &Failure::queuing_thread) == 0) {
    failures_.push_back({queuing_thread, error});
  }
  if (!failure_since_event_) failure_since_event_ = error;
  has_failures_.store(true, std::memory_order_relaxed);
}

// A failure goes to the first thread that synchronises, and also to the thread that queued the
// failed work: another's synchronise must not turn its own into a success.
void Stream::throw_failure() {
  const std::lock_guard lock(mutex_);
  const bool sticks = stop_on_failure_.load(std::memory_order_relaxed);
  auto found = std::ranges::find(failures_, this_thread(), &Failure::queuing_thread);
  if (found == failures_.end()) {
    found = std::ranges::find_if(failures_,
                                 [&](const Failure& f) { return sticks || !f.error.reported(); });
  }
  if (found == failures_.end()) return;
  const Error error = found->error;
  if (found->queuing_thread == this_thread() && !sticks) failures_.erase(found);
  has_failures_.store(!failures_.empty(), std::memory_order_relaxed);
  failure_since_event_.reset();
  throw Error(error);
}

std::optional<Error> Stream::failure_for_event() {
  if (!has_failures_.load(std::memory_order_relaxed)) return std::nullopt;
  const std::lock_guard lock(mutex_);
  if (failure_since_event_) return std::exchange(failure_since_event_, std::nullopt);
  for (const Failure& failure : failures_) {
    if (!failure.error.reported()) return failure.error;
  }
  return std::nullopt;
}

bool Stream::synchronize(Timeout timeout) {
  const uint64_t aborts = aborts_.load(std::memory_order_relaxed);
  const uint64_t position = queued();
  if (!has_reached(position) && !wait(position, timeout)) return false;
  if (rehearsing()) Hazards::instance().learn(knowledge_at(position));
  if (has_failures_.load(std::memory_order_relaxed)) [[unlikely]]
    throw_failure();
  if (aborts_.load(std::memory_order_relaxed) != aborts) [[unlikely]]
    throw aborted();
  return true;
}

bool Stream::query() {
  const uint64_t position = queued();
  if (!has_reached(position)) poke();
  if (!has_reached(position)) return false;
  if (rehearsing()) Hazards::instance().learn(knowledge_at(position));
  return true;
}

Knowledge Stream::knowledge_at(uint64_t position) {
  const std::lock_guard lock(mutex_);
  Knowledge known = inherited_;
  known[identity_] = position;
  return known;
}

void Stream::inherit(const Knowledge& known) {
  const std::lock_guard lock(mutex_);
  merge(inherited_, known);
}

Ref<Stream> create_stream(int32_t device) {
  Background::instance().add_user();
  try {
    return HandleTable<Stream>::instance().insert(std::make_unique<Stream>(device));
  } catch (const std::exception&) {
    Background::instance().remove_user();
    throw;
  }
}

void destroy_stream(const Ref<Stream>& stream) {
  if (!stream.retire()) return;
  stream->abort();
  if (rehearsing()) Hazards::instance().learn(stream->knowledge_at(stream->queued()));
  Background::instance().remove_user();
}

}  // namespace hccl4py
