#include "runtime/stream.h"

#include <algorithm>

#include "chip/chip.h"
#include "runtime/device_failures.h"
#include "runtime/progress_thread.h"
#include "support/memory_file.h"

namespace hccl4py::engine {
namespace {

// Queuing must return within microseconds, and a pass must leave room for deadlines and aborts.
constexpr size_t kQueuingBytes = 64 * kKiB;
constexpr size_t kPassBytes = 4 * kMiB;

uint64_t next_identity() {
  static std::atomic<uint64_t> last{0};  // Any thread adds to it; relaxed.
  return last.fetch_add(1, std::memory_order_relaxed) + 1;
}

struct ThreadState {
  uint64_t identity = 0;  // Unlike a pthread_t, never reused.
  const Stream* first_stream = nullptr;
  bool has_several_streams = false;
};

ThreadState& thread_state() {
  thread_local constinit ThreadState state;
  if (state.identity == 0) [[unlikely]]
    state.identity = next_identity();
  return state;
}

uint64_t this_thread() { return thread_state().identity; }

Error aborted() {
  return {ACL_ERROR_RT_STREAM_ABORT, "the stream was aborted, and its queued work was dropped"};
}

}  // namespace

Stream::Stream(int32_t device) : device_(device), identity_(next_identity()) {}

Stream::~Stream() { drop_all(aborted()); }

void Stream::enqueue(std::unique_ptr<Task> task, std::span<const Use> uses, bool advances) {
  if (!failures_.is_empty()) [[unlikely]]
    throw_if(failures_.final_failure(true));
  ThreadState& thread = thread_state();
  task->queuing_thread_ = thread.identity;
  if (thread.first_stream == nullptr) thread.first_stream = this;
  thread.has_several_streams |= thread.first_stream != this;
  if (!uses.empty()) task->operation_ = RaceChecker::instance().record(uses, identity_);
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
      is_dormant_.store(false, std::memory_order_relaxed);
      head_.store(added, std::memory_order_release);
    } else {
      tail_->next_ = added;
    }
    tail_ = added;
  }
  if (advances) advance(kQueuingBytes);
  ProgressThread::instance().nudge(!has_reached(position));
}

Progress Stream::advance() { return advance(kPassBytes); }

void Stream::poke(uint64_t position) {
  // On a chip, polling is how a program waits.
  if (rehearsing()) note_awaited(position);
  advance(kPassBytes / 4);
}

Progress Stream::advance(size_t budget_bytes) {
  const std::unique_lock driver(driver_lock_, std::try_to_lock);
  return driver ? drive(budget_bytes) : Progress::kStalled;
}

Progress Stream::drive(size_t budget_bytes) {
  Progress overall = Progress::kStalled;
  while (Task* const task = head_.load(std::memory_order_acquire)) {
    Progress progress = Progress::kDone;
    try {
      if (!failures_.is_empty()) [[unlikely]]
        drop_if_stopped(*task);
      if (!task->is_dropped_) [[likely]]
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
  if (overall == Progress::kMoved) {
    moves_.store(moves() + 1, std::memory_order_relaxed);
    wake_sleepers();
  }
  return overall;
}

template <class Action>
void Stream::drive_head(const Action& action) {
  const std::unique_lock driver(driver_lock_, std::try_to_lock);
  Task* const task = driver ? head_.load(std::memory_order_acquire) : nullptr;
  if (task == nullptr || task->is_dropped_) return;
  try {
    action(*task);
  } catch (const std::exception&) {
    fail_head(current_error());
    wake_sleepers();
  }
}

void Stream::watchdog(Instant now) {
  drive_head([&](Task& task) {
    task.watchdog(now, !has_reached(awaited_.load(std::memory_order_relaxed)));
  });
}

void Stream::before_sleep(Sleep& sleep) {
  drive_head([&](Task& task) { task.before_sleep(sleep); });
}

bool Stream::waits_for_this_core() {
  bool does = false;
  drive_head([&](Task& task) { does = task.waits_for_core(sched_getcpu()); });
  return does;
}

// Whoever else drives the task afterwards wakes this thread, so the last check is under the lock.
std::optional<WakeSource> Stream::prepare_to_block(uint64_t position) {
  const std::lock_guard driver(driver_lock_);
  // The head is null while another thread is half-way through queuing the first task.
  Task* const task = head_.load(std::memory_order_acquire);
  if (has_reached(position) || task == nullptr) return std::nullopt;
  WakeSource source;
  if (!task->is_dropped_) task->before_blocking(source);
  return drive(kPassBytes) == Progress::kStalled && !source.is_forbidden ? std::optional(source)
                                                                         : std::nullopt;
}

void Stream::finish_head() {
  const std::unique_ptr<Task> task(head_.load(std::memory_order_relaxed));
  const std::lock_guard lock(queue_lock_);
  head_.store(task->next_, std::memory_order_release);
  if (task->next_ == nullptr) tail_ = nullptr;
  finished_.store(finished_.load(std::memory_order_relaxed) + 1, std::memory_order_release);
}

void Stream::note_head_failure(const Error& error, bool is_news) {
  failures_.note(head_.load(std::memory_order_relaxed)->queuing_thread_,
                 finished_.load(std::memory_order_relaxed) + 1, error, is_news);
}

void Stream::fail_head(const Error& error) {
  note_head_failure(error, true);
  finish_head();
}

void Stream::drop_if_stopped(Task& task) {
  const std::optional<Error> first = failures_.final_failure(false);
  if (first) task.cancel(*first);
  throw_if(first);
}

// Only the threads that queued the dropped work, or are waiting now, need to hear of the drop.
void Stream::drop_all(const Error& reason) {
  while (Task* const task = head_.load(std::memory_order_acquire)) {
    note_head_failure(reason, false);
    task->cancel(reason);
    finish_head();
  }
}

void Stream::abort() {
  {
    const std::lock_guard driver(driver_lock_);
    if (is_idle()) return;
    aborts_.fetch_add(1, std::memory_order_relaxed);
    drop_all(aborted());
  }
  failures_.forget(this_thread());
  if (rehearsing()) learn({{identity_, clock()[identity_]}});
  wake_sleepers();
  ProgressThread::instance().nudge(false);
}

void Stream::abort(const std::function<bool(const Task&)>& matches) {
  std::set<uint64_t> dropped;
  {
    const std::lock_guard driver(driver_lock_);
    const std::lock_guard queue(queue_lock_);
    uint64_t position = finished_.load(std::memory_order_relaxed) + 1;
    for (Task* task = head_.load(std::memory_order_acquire); task != nullptr;
         task = task->next_, ++position) {
      if (!matches(*task) || std::exchange(task->is_dropped_, true)) continue;
      if (dropped.empty()) aborts_.fetch_add(1, std::memory_order_relaxed);
      dropped.insert(task->operation_);
      if (task->queuing_thread_ != this_thread())
        failures_.note(task->queuing_thread_, position, aborted(), false);
      task->cancel(aborted());
    }
  }
  if (rehearsing()) RaceChecker::instance().drop(identity_, dropped);
  advance(kQueuingBytes);
  ProgressThread::instance().nudge(!is_idle());
}

void Stream::visit_head(const std::function<void(Task*)>& visit) {
  const std::lock_guard driver(driver_lock_);
  visit(head_.load(std::memory_order_acquire));
}

bool Stream::synchronize(Timeout timeout) {
  const uint64_t aborts = aborts_.load(std::memory_order_relaxed);
  const VectorClock earlier = clock();
  const uint64_t position = queued();
  if (!has_reached(position) && !wait(position, timeout)) return false;
  learn(earlier);
  if (!failures_.is_empty()) [[unlikely]]
    throw_if(failures_.take_for_synchronise(this_thread()));
  if (aborts_.load(std::memory_order_relaxed) != aborts) [[unlikely]]
    throw aborted();
  return true;
}

void Stream::drain() {
  const VectorClock earlier = clock();
  wait(queued(), std::nullopt);
  learn(earlier);
  throw_failure();
}

void Stream::throw_failure() {
  if (!failures_.is_empty()) throw_if(failures_.peek(this_thread()));
}

bool Stream::query() {
  const VectorClock earlier = clock();
  const uint64_t position = queued();
  if (!has_reached(position)) poke(position);
  if (!has_reached(position)) return false;
  learn(earlier);
  return true;
}

VectorClock Stream::clock() const {
  return rehearsing() ? RaceChecker::instance().clock_of(identity_) : VectorClock();
}

void Stream::learn(const VectorClock& clock) {
  if (!clock.empty()) [[unlikely]]
    RaceChecker::instance().merge(RaceChecker::kHost, clock);
}

bool uses_several_streams() { return thread_state().has_several_streams; }

Ref<Stream> create_stream(int32_t device) {
  ProgressThread::instance().add_user();
  try {
    Ref<Stream> stream = HandleTable<Stream>::instance().insert(std::make_unique<Stream>(device));
    rehearsal::stop_with_its_device(*stream);
    return stream;
  } catch (const std::exception&) {
    ProgressThread::instance().remove_user();
    throw;
  }
}

void destroy_stream(const Ref<Stream>& stream) {
  if (!stream.retire()) return;
  stream->abort();
  if (rehearsing()) {
    RaceChecker& races = RaceChecker::instance();
    races.merge(RaceChecker::kHost, races.clock_of(stream->identity()));
    races.remove(stream->identity());
  }
  ProgressThread::instance().remove_user();
}

}  // namespace hccl4py::engine
