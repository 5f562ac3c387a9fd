#include "runtime/event.h"

#include "chip/chip.h"
#include "runtime/device_failures.h"

namespace hccl4py::engine {

struct Mark {
  Ref<Stream> stream;
  uint64_t position = 0;
  // In rehearsal, as of the record call: the stream's clock, the count of operations, and the time.
  VectorClock clock;
  uint64_t operations = 0;
  Instant made;
  // Written by the record task; to be read once the stream has reached `position`.
  Instant time;
  std::optional<Error> failure;
  // Guarded by the event's mutex.
  bool is_over = false;
  void (*callback)() = nullptr;

  bool is_reached() const { return stream->has_reached(position); }
};

class Event::RecordTask : public Task {
 public:
  RecordTask(std::shared_ptr<State> state, std::shared_ptr<Mark> mark)
      : state_(std::move(state)), mark_(std::move(mark)) {}

  // Only now does the stream count the task as finished.
  ~RecordTask() override {
    const std::lock_guard lock(state_->mutex);
    mark_->is_over = true;
    if (mark_->callback != nullptr) mark_->callback();
  }

  void on_queued(uint64_t position) noexcept override { mark_->position = position; }

  Progress advance(size_t& /*budget_bytes*/) override {
    complete();
    return Progress::kDone;
  }

  void cancel(const Error& /*reason*/) override { complete(); }

 private:
  void complete() {
    mark_->time = Clock::now();
    mark_->failure = mark_->stream->failures().take_for_event(queuing_thread());
    const std::lock_guard lock(state_->mutex);
    state_->latched = mark_;
  }

  std::shared_ptr<State> state_;
  std::shared_ptr<Mark> mark_;
};

class Event::WaitTask : public Task {
 public:
  WaitTask(Event& event, Timeout limit)
      : mark_(event.latest()),
        state_(event.state_),
        latching_(event.kind_ == Kind::kLatching),
        limit_(limit) {
    state_->waits.fetch_add(1, std::memory_order_relaxed);
  }
  ~WaitTask() override { state_->waits.fetch_sub(1, std::memory_order_release); }

  void watchdog(Instant now, bool /*is_awaited*/) override {
    since_ = std::min(since_, now);
    if (limit_ && now - since_ >= *limit_) {
      fail(ACL_ERROR_RT_WAIT_TIMEOUT, "a stream waited for an event for ", whole_seconds(*limit_),
           " s (aclrtSetOpWaitTimeout)");
    }
  }

  Progress advance(size_t& /*budget_bytes*/) override {
    if (mark_ && !mark_->is_reached()) return Progress::kStalled;
    if (latching_) {
      const std::lock_guard lock(state_->mutex);
      if (!state_->latched) return Progress::kStalled;
    }
    return Progress::kDone;
  }

 private:
  std::shared_ptr<Mark> mark_;
  std::shared_ptr<State> state_;
  bool latching_;
  Timeout limit_;
  Instant since_ = Instant::max();
};

class Event::ResetTask : public Task {
 public:
  explicit ResetTask(std::shared_ptr<State> state) : state_(std::move(state)) {}

  Progress advance(size_t& /*budget_bytes*/) override {
    const std::lock_guard lock(state_->mutex);
    state_->latched.reset();
    return Progress::kDone;
  }

 private:
  std::shared_ptr<State> state_;
};

std::shared_ptr<Mark> Event::latest() {
  const std::lock_guard lock(state_->mutex);
  return state_->latest;
}

void Event::record(const Ref<Stream>& stream) {
  auto mark = std::make_shared<Mark>();
  mark->stream = stream;
  if (rehearsing()) {
    mark->clock = RaceChecker::instance().clock_of(stream->identity());
    mark->operations = RaceChecker::instance().operations();
    mark->made = Clock::now();
  }
  stream->enqueue(std::make_unique<RecordTask>(state_, mark));
  const std::lock_guard lock(state_->mutex);
  for (const uint64_t waiter : std::exchange(state_->early_waiters, {}))
    RaceChecker::instance().end_blind_wait(waiter, mark->clock);
  state_->is_reset = false;
  state_->latest = std::move(mark);
}

void Event::hold_back(Stream& stream, Timeout limit) {
  stream.enqueue(std::make_unique<WaitTask>(*this, limit));
  if (!rehearsing()) return;
  const std::lock_guard lock(state_->mutex);
  if (state_->latest) RaceChecker::instance().merge(stream.identity(), state_->latest->clock);
  if (kind_ == Kind::kLatching && state_->is_reset) {
    state_->early_waiters.push_back(stream.identity());
    RaceChecker::instance().begin_blind_wait(stream.identity());
  }
}

void Event::reset(Stream& stream) {
  if (kind_ != Kind::kLatching) {
    fail(ACL_ERROR_RT_PARAM_INVALID,
         "only an event from aclrtCreateEventWithFlag(ACL_EVENT_SYNC) can be reset");
  }
  stream.enqueue(std::make_unique<ResetTask>(state_));
  const std::lock_guard lock(state_->mutex);
  state_->is_reset = true;
}

bool Event::query() {
  const auto mark = latest();
  if (!mark) return true;
  if (!mark->is_reached()) mark->stream->poke(mark->position);
  if (!mark->is_reached()) return false;
  if (rehearsing()) RaceChecker::instance().merge(RaceChecker::kHost, mark->clock);
  return true;
}

// A chip may always be slower, so "not yet" is never wrong. The lag lets an allocator reuse a block
// that lacked record_stream before the allocator's polls for other blocks have marked that block
// reusable too, which would hide the race.
bool Event::query_for_library() {
  constexpr uint64_t kLagOperations = 16;
  constexpr Duration kLag = 100ms;
  RaceChecker& races = RaceChecker::instance();
  const auto mark = latest();
  if (!mark || !races.is_on()) return query();
  if (!mark->is_reached()) return false;
  if (races.has_host_merged(mark->clock)) return true;
  if (races.operations() - mark->operations < kLagOperations && Clock::now() - mark->made < kLag)
    return false;
  races.allow_reuse(mark->clock);
  return true;
}

bool Event::synchronize(Timeout timeout) {
  const auto mark = latest();
  if (!mark) return true;
  if (!mark->stream->wait(mark->position, timeout)) return false;
  if (rehearsing()) RaceChecker::instance().merge(RaceChecker::kHost, mark->clock);
  if (!mark->failure || rehearsal::only_streams_report_failures(mark->stream->device()))
    return true;
  mark->stream->failures().mark_seen(mark->position);
  throw Error(*mark->failure);
}

void Event::notify(void (*callback)()) {
  std::unique_lock lock(state_->mutex);
  const std::shared_ptr<Mark> mark = state_->latest;
  if (!mark || mark->is_over) return callback();
  mark->callback = callback;
  lock.unlock();
  mark->stream->await_passively(mark->position);
}

Duration Event::since(Event& start) {
  const auto first = start.latest();
  const auto last = latest();
  if (!first || !last) fail(ACL_ERROR_RT_INTERNAL_ERROR, "an event has never been recorded");
  if (!first->is_reached() || !last->is_reached()) {
    fail(ACL_ERROR_RT_EVENT_TIMESTAMP_INVALID, "an event has no time yet; synchronise first");
  }
  return last->time - first->time;
}

}  // namespace hccl4py::engine
