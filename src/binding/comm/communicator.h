// The base of Python's Communicator. The GIL guards it.
//
// Its life is in communicator.cpp, the start of a call in direct.cpp or submission.cpp, and its end
// in completion.cpp.
#pragma once

#include <map>

#include "abi/arguments.h"
#include "abi/group.h"
#include "fork.h"
#include "queue/stall_clock.h"

namespace hccl4py {

// How the caller wants a call run.
struct Mode {
  Mode(nb::handle async_op, nb::handle given_stream)
      : is_async(!async_op.is(Py_False) && to_truth(async_op, "async_op")), stream(given_stream) {}

  bool is_async;
  nb::handle stream;

  bool blocks() const { return !is_async && stream.is_none(); }
};

// One C call of a method.
struct Call {
  LaneId lane;
  Operands operands;
  Launch launch;
};

using Requests = std::span<const RequestPtr>;

class Communicator {
 public:
  // From a root info, or if `table` is not None from that path.
  Communicator(uint32_t size, nb::handle root_info, nb::handle table, uint32_t rank, int32_t device,
               const InitOptions& options, nb::handle config);
  // On an HcclComm that has been made already.
  Communicator(nb::handle handle, Timeout timeout, bool owns_handle);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  uint32_t rank() const { return rank_; }
  uint32_t size() const { return size_; }
  int32_t device() const { return device_; }
  uint32_t local_rank() const { return local_rank_; }
  const std::string& name() const { return name_; }
  // Each member's rank in the job; empty if the library cannot say.
  const std::vector<uint32_t>& job_ranks() const { return job_ranks_; }
  void set_job_ranks(std::vector<uint32_t> job_ranks) { job_ranks_ = std::move(job_ranks); }
  aclrtContext context() const { return context_; }
  Timeout timeout() const { return timeout_; }
  void set_timeout(Timeout timeout) { timeout_ = timeout; }
  nb::object handle() const { return handle_object_; }
  bool is_closed() const { return state_ == State::kClosed || handle_->pointer == nullptr; }

  // Raises if it is closed, has failed or belongs to a parent process, or if the thread is in a
  // group.
  void check_usable() const {
    if (state_ != State::kOpen || forks_ != fork_count || handle_->pointer == nullptr ||
        OpenGroup::current() != nullptr) [[unlikely]]
      refuse_use();
  }
  [[noreturn]] void refuse_use() const;

  // Returns `result` once the call is over, or at once a Work for it. `launch` is a Launch.
  template <class Callable>
  nb::object submit(LaneId lane, Operands operands, nb::handle result, Mode mode,
                    const Callable& launch) {
    const Launch borrowed = std::cref(launch);  // Allocates nothing.
    if (runs_directly(operands, mode)) [[likely]]
      return run_directly(lane, operands, result, borrowed);
    if (is_eager(lane, operands, mode)) return run_eagerly(lane, operands, result, borrowed);
    Call call{lane, operands, launch};
    return submit({&call, 1}, result, mode);
  }
  // The same for calls that are independent of one another.
  nb::object submit(std::span<Call> calls, nb::handle result, Mode mode);
  // Whether a batch must go whole on one stream, and not as a call for each item.
  bool takes_whole_batch(Operands operands, Mode mode) const;

  // These three say whether the requests have finished, and fail the communicator at its time-out.
  bool poll(Requests requests, StallClock& clock);
  bool wait(Requests requests, StallClock& clock, Timeout limit = {});
  void wait(const RequestPtr& request);
  // Waits for the requests that write this memory.
  void await_writers(Operand operand);
  // Raises the failure if one of these finished requests has failed.
  void check_succeeded(Requests requests) const;
  // The same, but the program does not count as having been told.
  void peek_at_outcome(Requests requests) const;

  // Calls `callback` once the requests have finished. Until then the program counts as waiting.
  uint64_t watch(Requests requests, nb::object callback);
  void acknowledge_failure() const { is_failure_known_ = true; }
  void unwatch(uint64_t id) { watches_.extract(id); }

  // For the completion thread: finishes what is over, and says how soon it should look again.
  enum class Urgency : uint8_t { kNone, kOccasional, kPolling };
  Urgency collect();

  // Fails it, and returns the handle of a new one, of the ranks that are left.
  nb::object shrink();
  void close();
  void abort();
  // The program is ending. Unfinished work gets `grace_seconds` with no progress, and is then
  // dropped.
  void leave(double grace_seconds);

 private:
  enum class State : uint8_t { kOpen, kFailed, kClosed };
  class UseScope;
  class LaunchLock;
  struct Teardown;

  // A call that has no request, since nothing else was under way.
  struct DirectCall {
    Lane& lane;
    Operands operands;
    RequestPtr request{};  // Once it has been promoted to one.
    bool has_failed = false;
  };

  struct Watch {
    std::vector<RequestPtr> requests;
    size_t unfinished;
    nb::object callback;
    StallClock clock{};
  };

  // The memory of failed calls. On a chip, a late peer can complete one until HcclCommDestroy.
  using RetainedMemory = std::vector<
      std::tuple<std::vector<Operand>, std::vector<MemoryHold>, std::vector<StagingLease>>>;

  // communicator.cpp
  void enter_device();
  void read_membership();
  Failure own_failure(uint32_t result, std::string explanation) const;
  void note_failure(const Failure& failure);
  bool drain(Timeout limit);
  void release();

  // direct.cpp
  bool runs_directly(Operands operands, Mode mode) const;
  nb::object run_directly(LaneId lane, Operands operands, nb::handle result, const Launch& launch);
  bool is_eager(LaneId lane, Operands operands, Mode mode);
  nb::object run_eagerly(LaneId lane, Operands operands, nb::handle result, const Launch& launch);
  bool is_free_for(Operands operands) const;
  template <class Action>
  void with_direct_call(DirectCall& call, const Launch& launch, const Action& action);
  void promote_direct_call();

  // submission.cpp
  aclrtStream stream_of(nb::handle given) const;
  void capture(std::span<Call> calls, aclrtStream stream);
  RequestPtr start(Call& call, aclrtStream foreign, Mode mode);
  void await_launches_on_device();
  std::optional<Failure> launch(Request& request);
  void launch_deferred();
  void make_urgent(Request& request);

  // completion.cpp
  bool advance(const Request& request);
  void advance_all();
  bool is_over(Request& request);
  bool has_failed(Request& request);
  void finish(Request& request, bool is_failure);
  void notify_watches(Request& request);
  void sleep_on(Request& request, int32_t milliseconds);
  void check_interrupts();
  void check_stall(Requests requests, StallClock& clock);
  void cancel(const Failure& reason);
  void abort_streams(Requests dropped);

  uint32_t size_ = 0;
  uint32_t rank_ = 0;
  int32_t device_ = 0;
  uint32_t local_rank_ = 0;
  std::string name_;
  std::vector<uint32_t> job_ranks_;
  Timeout timeout_;
  const unsigned forks_ = fork_count;
  aclrtContext context_ = nullptr;
  nb::object handle_object_;
  CommHandle* handle_ = nullptr;
  const bool owns_handle_;

  State state_ = State::kOpen;
  std::optional<Failure> failure_;         // The first.
  mutable bool is_failure_known_ = false;  // It has been raised.
  bool is_aborted_ = false;                // No request may stay on a stream.
  bool may_still_run_ = false;             // An abort was refused, so no buffer can ever be let go.
  size_t users_ = 0;

  Ordering ordering_;
  StagingPool pool_;
  RetainedMemory retained_;
  DirectCall* direct_ = nullptr;
  std::map<uint64_t, Watch> watches_;  // The oldest first.
  uint64_t last_watch_ = 0;
};

// Marks the communicator as in use by this thread, and makes its context current. The last scope
// to end frees a communicator that has been closed.
class Communicator::UseScope {
 public:
  explicit UseScope(Communicator& communicator)
      : communicator_(communicator), context_(communicator.context_) {
    if (communicator_.direct_ != nullptr) [[unlikely]]
      communicator_.promote_direct_call();
    ++communicator_.users_;
  }
  UseScope(const UseScope&) = delete;
  UseScope& operator=(const UseScope&) = delete;
  ~UseScope() {
    if (--communicator_.users_ == 0 && communicator_.state_ == State::kClosed)
      communicator_.release();
  }

 private:
  Communicator& communicator_;
  ContextScope context_;
};

// For memory that a device may yet write to.
template <class T>
void keep_for_ever(T&& value) {
  static auto& kept = *new std::vector<std::remove_cvref_t<T>>;
  kept.push_back(std::forward<T>(value));
}

}  // namespace hccl4py
