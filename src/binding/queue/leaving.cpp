// The end of a queue: closing, aborting, and leaving at exit.
#include "queue/leaving.h"

#include <algorithm>
#include <tuple>

#include "flat/flat.h"
#include "queue/completion_thread.h"

namespace hccl4py {

void RequestQueue::drain() {
  const auto is_over = [&] { return callbacks_.is_empty() || Callbacks::is_inside_one(); };
  // Callbacks, and other threads, may add more.
  while (!comm_.failure && !(ordering_.is_idle() && is_over())) {
    const std::vector<RequestPtr> last = ordering_.newest();
    // In slices, since a failure in one lane makes it pointless to wait for another.
    for (StallClock clock; !comm_.failure && !wait(last, clock, kSliceMs / 1000.0);) advance_all();
    await_callbacks([&] { return is_over() || !ordering_.is_idle(); });
  }
  if (!comm_.failure && last_watch_ != 0) CompletionThread::instance().await_notices();
}

void RequestQueue::abort() {
  const UseScope in_use(*this);
  comm_.is_closed = true;
  advance_all();
  if (!ordering_.is_idle())
    cancel(comm_.own_failure(HCCL_E_UNAVAIL, "the communicator was aborted"));
}

// One queue's part in leave().
class RequestQueue::Departure {
 public:
  Departure(RequestQueue& queue, bool is_clean, bool is_exit, bool& has_given_up)
      : queue_(queue),
        is_patient_(is_clean && !(is_exit && has_peer_in_process())),
        is_exit_(is_exit),
        is_crash_(is_exit && !is_clean),
        has_given_up_(has_given_up) {
    const UseScope in_use(queue_);
    horizon_ = queue_.ordering_.last_number();
  }

  // Waits for a moment. Returns false if there is nothing to wait for.
  bool wait() {
    const UseScope in_use(queue_);
    queue_.advance_all();
    return wait_for_requests() || (!queue_.callbacks_.is_empty() && wait_for_callbacks());
  }

  void close() {
    const CommState& comm = queue_.comm_;
    if (comm.is_closed) return;
    if (comm.failure ? !comm.is_failure_known : !queue_.ordering_.is_idle()) {
      PySys_FormatStderr(
          "hccl4py: rank %u left its communicator without waiting for a call that %s%s\n",
          comm.rank, comm.failure ? "failed: " : "is now dropped",
          comm.failure ? comm.failure->what() : "");
    }
    queue_.abort();
  }

 private:
  static constexpr std::chrono::seconds kGrace{2};

  // A peer in this process is leaving too, and would close only after this rank.
  bool has_peer_in_process() const {
    const CommState& comm = queue_.comm_;
    for (uint32_t rank = 0; rank < comm.size && comm.pointer() != nullptr; ++rank) {
      Hccl4pyMember member{};
      the_library.Hccl4pyCommGetMember(comm.pointer(), rank, &member);
      if (rank != comm.rank && member.pid == getpid()) return true;
    }
    return false;
  }

  // As when two ranks that are leaving each have a send that the other will never receive.
  bool is_deadlocked() const {
    bool is = false;
    the_library.Hccl4pyCommIsDeadlocked(queue_.comm_.pointer(), &is);
    return is;
  }

  bool wait_for_requests() {
    // The calls that other threads go on making must not keep the program alive.
    std::vector<RequestPtr> due = queue_.ordering_.all();
    std::erase_if(due, [&](const RequestPtr& each) {
      return each->number > horizon_ && !each->is_from_callback;
    });
    if (due.empty() || queue_.comm_.is_closed) return false;
    const uint64_t progress =
        queue_.ordering_.progress(std::ranges::max(due, {}, &Request::number)->number);
    if (std::exchange(progress_, progress) != progress) progressed_at_ = Clock::now();

    const auto needed = std::ranges::find(due, false, &Request::is_receive);
    const bool has_callbacks_call = std::ranges::any_of(due, &Request::is_from_callback);
    const bool is_patient = is_patient_ || (has_callbacks_call && !is_exit_);
    const bool has_stalled = Clock::now() - progressed_at_ > kGrace &&
                             (needed == due.end() || !is_patient || is_deadlocked());
    // A running callback may yet make calls, unless it is waiting for a request in `due`.
    if (has_stalled && !has_callbacks_call && !queue_.comm_.failure && wait_for_callbacks())
      return true;
    if (queue_.comm_.failure || has_stalled) {
      close();
    } else {
      queue_.sleep_on(needed != due.end() ? **needed : *due.front(), kSliceMs);
      queue_.check_interrupts();
      if (needed != due.end()) queue_.check_stall({needed, due.end()}, stall_clock_);
    }
    return true;
  }

  bool wait_for_callbacks() {
    if (has_given_up_ || Callbacks::running_count() == 0 || Callbacks::is_inside_one())
      return false;
    CompletionThread::instance().await_change(kSliceMs);
    queue_.check_interrupts();
    const std::optional<Failure> expired = callback_clock_.check(queue_);
    has_given_up_ = expired || (is_crash_ && Clock::now() - progressed_at_ > kGrace);
    if (has_given_up_) {
      PySys_FormatStderr("hccl4py: rank %u left its communicator, having %s\n", queue_.comm_.rank,
                         expired ? expired->what() : "failed while a callback was running");
    }
    return true;
  }

  RequestQueue& queue_;
  const bool is_patient_;
  const bool is_exit_;
  const bool is_crash_;
  bool& has_given_up_;  // On waiting for callbacks. All the departures share this flag.
  uint64_t horizon_ = 0;
  uint64_t progress_ = 0;
  Clock::time_point progressed_at_ = Clock::now();
  StallClock stall_clock_;
  CallbackClock callback_clock_;
};

void leave(std::span<RequestQueue* const> queues, bool is_clean, bool is_exit) {
  bool has_given_up = false;
  std::vector<RequestQueue::Departure> departures;
  for (RequestQueue* queue : queues) {
    if (!queue->comm().is_inherited())
      departures.emplace_back(*queue, is_clean, is_exit, has_given_up);
  }
  const auto wait_for_all = [&] {
    // A callback of one communicator may use another, so an idle communicator stays open while any
    // other is busy.
    while (std::ranges::count_if(departures, &RequestQueue::Departure::wait) != 0) {
    }
  };
  wait_for_all();
  for (RequestQueue::Departure& departure : departures) departure.close();
  wait_for_all();  // For the callbacks of the calls that were dropped.
}

// What a closed communicator still owns. Its HcclComm is destroyed first.
struct RequestQueue::Teardown {
  nb::object handle;
  bool owns_handle;
  bool may_still_run;
  aclrtContext context;
  std::vector<OwnedStream> streams;
  StagingPool pool;
  RetainedMemory retained;

  // NOLINTNEXTLINE(bugprone-exception-escape): only a lack of memory could escape.
  ~Teardown() {
    const ContextScope scope(context);
    try {
      if (owns_handle && CommHandle::in(handle)->pointer != nullptr) flat::destroy_comm(handle);
    } catch (const Failure&) {  // NOLINT(bugprone-empty-catch): nothing more can be done for it.
    }
    if (may_still_run || (CommHandle::in(handle)->pointer != nullptr && !retained.empty()))
      keep_for_ever(std::move(retained));
    // Destroying a stream waits for its work.
    if (may_still_run) keep_for_ever(std::pair(std::move(streams), std::move(pool)));
    std::ignore = std::pair(std::exchange(streams, {}), std::exchange(retained, {}));
    pool.clear();
  }
};

void RequestQueue::release() {
  std::vector<OwnedStream> streams = ordering_.take_streams();
  if (streams.empty()) return;
  std::unique_ptr<Teardown> teardown(new Teardown{comm_.handle_object, comm_.owns_handle,
                                                  may_still_run_, comm_.context, std::move(streams),
                                                  std::move(pool_), std::move(retained_)});
  // A destroy must not become part of the program's group.
  if (OpenGroup* const group = OpenGroup::current()) group->keep(std::move(teardown));
}

}  // namespace hccl4py
