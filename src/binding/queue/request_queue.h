// A communicator's one scheduler: it starts each call, orders it, waits for it and finishes it. The
// GIL guards it.
#pragma once

#include <map>
#include <tuple>

#include "abi/method.h"
#include "queue/callbacks.h"
#include "queue/stall_clock.h"

namespace hccl4py {

// How the caller wants a call run.
struct Mode {
  bool blocks() const { return !is_async && stream.is_none(); }
  Mode as(const Method& part_of) const { return {is_async, stream, &part_of, epilogue, origin}; }

  bool is_async;
  nb::handle stream;
  const Method* method = nullptr;  // The Python method that the call is part of, if any.
  nb::handle epilogue{};           // Unless null, a function and the arrays that it writes.
  uint32_t origin = 0;             // See callbacks.h.
};

// One C call of a method.
struct Call {
  LaneId lane;
  Operands operands;
  Launch launch;
  Preparation prepare{};
};

class RequestQueue {
 public:
  explicit RequestQueue(CommState& comm) : comm_(comm), callbacks_(comm) {}
  RequestQueue(const RequestQueue&) = delete;
  RequestQueue& operator=(const RequestQueue&) = delete;

  const CommState& comm() const { return comm_; }
  Callbacks& callbacks() { return callbacks_; }
  // In the communicator's context, before any call.
  void open() { ordering_.lane(LaneId::kCollectives); }

  // Returns `result` once the call is over, or at once a Work for it. `launch` is a Launch.
  template <class Callable>
  nb::object submit(LaneId lane, Operands operands, nb::handle result, const Mode& mode,
                    const Callable& launch) {
    if (is_direct(lane, operands, mode)) [[likely]]
      return run_directly(lane, operands, result, mode.is_async,
                          std::cref(launch));  // Allocates nothing.
    Call call{lane, operands, launch};
    return submit({&call, 1}, result, mode);
  }
  // The same for calls that are independent of one another. The last call has the epilogue.
  nb::object submit(std::span<Call> calls, nb::handle result, const Mode& mode);
  // Whether a batch must go whole on one stream, and not as a call for each item.
  bool takes_whole_batch(Operands operands, const Mode& mode) const;

  // What an exception from a signal handler does to the communicator, in a wait.
  enum class Interruption : uint8_t { kAborts, kLeavesQueued };
  // These two say whether the requests have finished, and fail the communicator at its time-out.
  bool poll(Requests requests, StallClock& clock);
  bool wait(Requests requests, StallClock& clock, Timeout limit = {},
            Interruption interruption = Interruption::kAborts);
  // Drives small requests for about as long as handing them to another thread would take, and says
  // whether they have finished.
  bool ends_soon(Requests requests);

  // Waits for the receives that write the array, which the caller is about to read by itself.
  void await_receives_into(nb::handle array);

  // Gives the completion thread `notice` once the requests have finished. Until then the program
  // counts as waiting, under `limit` if given, and else under the communicator's time-out.
  uint64_t watch(Requests requests, nb::object notice, Timeout limit);
  void unwatch(uint64_t id) { watches_.extract(id); }

  // For the completion thread: finishes what is over, and says how soon it should look again.
  enum class Urgency : uint8_t { kNone, kOccasional, kPolling };
  Urgency collect();

  // Fails the communicator. Afterwards nothing that was queued touches a buffer.
  void cancel(const Failure& reason);
  // Waits for all requests and callbacks, or until the communicator fails.
  void drain();
  // Marks the communicator as closed, and drops what is unfinished.
  void abort();

  class Departure;
  class UseScope;

 private:
  class CallbackClock;
  struct Teardown;

  // A call that has no request, since nothing else was under way.
  struct DirectCall {
    std::shared_ptr<Lane> lane;
    Operands operands;
    aclrtStream stream;
    bool is_from_callback;
    bool has_tensors = false;
    bool may_move = false;
    RequestPtr request{};  // Set once the call has been promoted.
  };

  struct Watch {
    std::vector<RequestPtr> requests;
    size_t unfinished;
    nb::object notice;
    StallClock clock{};
  };

  // The memory of failed calls, on a back end that may go on using it after an abort.
  using RetainedMemory = std::vector<
      std::tuple<std::vector<Operand>, std::vector<MemoryHold>, std::vector<StagingLease>>>;

  // direct.cpp
  bool is_free_for(Operands operands, const Mode& mode) const;
  bool is_direct(LaneId lane, Operands operands, const Mode& mode);
  nb::object run_directly(LaneId lane, Operands operands, nb::handle result, bool is_async,
                          const Launch& launch);
  void try_to_finish(DirectCall& call, bool is_async);
  void fail_direct_call(DirectCall& call, const Failure& failure);
  void promote_direct_call();

  // start.cpp
  aclrtStream stream_of(nb::handle given) const;
  void capture(std::span<Call> calls, aclrtStream stream);
  RequestPtr make_request(Call& call, const Mode& mode, nb::handle epilogue);
  void start(const RequestPtr& request, bool blocks);
  void await_turn_on_device();
  std::optional<Failure> launch(Request& request, bool releases_gil);
  void launch_deferred();
  void make_urgent(Request& request);

  // finish.cpp
  bool advance(const Request& request);
  void advance_all();
  bool is_over(Request& request);
  void conclude(Request& request);
  void finish(Request& request, bool is_failure);
  void abort_streams(Requests dropped);

  // waiting.cpp
  void wait(const RequestPtr& request);
  void await_callbacks(const std::function<bool()>& are_over);
  void sleep_on(Request& request, int32_t milliseconds);
  void check_interrupts();
  void note_interruption();
  Timeout limit_of(const StallClock& clock) const {
    return clock.own_limit ? clock.own_limit : comm_.timeout;
  }
  // Fails the communicator if the monitor knows that the request cannot finish.
  void consult_monitor(Requests requests, bool is_awaited);
  void check_stall(Requests requests, StallClock& clock);

  // leaving.cpp
  void release();

  CommState& comm_;
  bool is_aborted_ = false;     // No request may stay on a stream.
  bool may_still_run_ = false;  // An abort was refused, so no buffer can ever be let go.
  bool needs_polling_ = false;  // The back end has declined to say when an event passes.
  size_t users_ = 0;

  Ordering ordering_;
  StagingPool pool_;
  Callbacks callbacks_;
  RetainedMemory retained_;
  DirectCall* direct_ = nullptr;
  std::map<uint64_t, Watch> watches_;  // The oldest first.
  std::vector<uint64_t> watches_with_limits_;
  uint64_t last_watch_ = 0;
};

// Marks the queue as in use by this thread, and makes its context current. The last scope to end
// frees a communicator that has been closed.
class RequestQueue::UseScope {
 public:
  explicit UseScope(RequestQueue& queue) : queue_(queue), context_(queue.comm_.context) {
    if (queue_.direct_ != nullptr) [[unlikely]]
      queue_.promote_direct_call();
    ++queue_.users_;
  }
  UseScope(const UseScope&) = delete;
  UseScope& operator=(const UseScope&) = delete;
  ~UseScope() {
    if (--queue_.users_ == 0 && queue_.comm_.is_closed) queue_.release();
  }

 private:
  RequestQueue& queue_;
  ContextScope context_;
};

// How long a caller has waited for callbacks while no callback ended or was in a call.
class RequestQueue::CallbackClock {
 public:
  // Warns of a long wait. Returns the failure once the communicator's time-out has passed.
  std::optional<Failure> check(const RequestQueue& queue);

 private:
  Clock::time_point since_ = Clock::now();
  uint64_t progress_ = 0;
  int warnings_ = 0;
};

// For memory that a device may yet write to.
template <class T>
void keep_for_ever(T&& value) {
  static auto& kept = *new std::vector<std::remove_cvref_t<T>>;
  kept.push_back(std::forward<T>(value));
}

}  // namespace hccl4py
