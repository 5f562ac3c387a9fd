// The base of Python's Communicator: it queues calls in order, keeps their arrays alive, waits, and
// makes the first failure stick. The GIL guards it, except where a field says otherwise.
#pragma once

#include <span>

#include "abi/arguments.h"
#include "abi/waiting.h"
#include "comm/request.h"

namespace hccl4py {

// How the caller wants a call run.
struct Mode {
  bool is_async;
  nb::handle stream;
};

// A non-owning reference to the code that calls the operator. It runs without the GIL.
class Launch {
 public:
  template <class Callable>
  Launch(const Callable& callable)  // NOLINT(google-explicit-constructor)
      : callable_(&callable), invoke_([](const void* target, HcclComm comm, aclrtStream stream) {
          (*static_cast<const Callable*>(target))(comm, stream);
        }) {}
  void operator()(HcclComm comm, aclrtStream stream) const { invoke_(callable_, comm, stream); }

 private:
  const void* callable_;
  void (*invoke_)(const void*, HcclComm, aclrtStream);
};

class Communicator {
 public:
  // From a root info, or if `table` is not None from that path.
  Communicator(uint32_t size, nb::handle root_info, nb::handle table, uint32_t rank, int32_t device,
               Timeout timeout, nb::handle config);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  uint32_t rank() const { return rank_; }
  uint32_t size() const { return size_; }
  int32_t device() const { return device_; }
  aclrtContext context() const { return context_; }
  Timeout timeout() const { return timeout_; }
  nb::object handle() const { return handle_object_; }

  // Raises if it is closed, has failed, or belongs to a parent process.
  void check_usable() const {
    if (is_closed_ || failure_ || forks_ != fork_count() || handle_->pointer == nullptr)
        [[unlikely]]
      refuse_use();
  }

  [[noreturn]] void refuse_use() const;

  // Returns `result` once the call is over, or at once a Work for it.
  nb::object submit(std::span<Operand> operands, nb::handle result, Mode mode, Launch launch);

  // Device memory that a call may scribble on, for as long as the operand lives.
  void give_scratch(Operand& operand, size_t bytes);

  // Finishes the jobs that are over, in order. Returns whether any remain.
  bool reap();
  void wait(const std::shared_ptr<Job>& job);
  // Returns false at once if there is none.
  bool wait_for_oldest();
  // Gives up the duty of reaping, unless jobs remain.
  bool dismiss_janitor();

  void close();
  void abort();
  // Aborts one that was never closed, and says on stderr what that hides.
  void abandon();

 private:
  class Visit;

  aclrtStream choose_stream(std::span<Operand> operands, Mode mode);
  aclrtStream stream_of(nb::handle given) const;
  void await_averages(std::span<const Operand> operands);
  void follow_last_call(aclrtStream stream);
  std::optional<Failure> queue(Job& job, HcclComm comm, const Staging& staging, Launch launch);
  void run_directly(Launch launch);
  bool wait_for_direct_call();
  void start_janitor();
  nb::object run_as_job(std::span<Operand> operands, nb::handle result, Mode mode, Launch launch);
  std::shared_ptr<Job> start_job(std::span<Operand> operands, aclrtStream stream, Launch launch);

  void keep_waiting(aclrtStream stream, const Slice& slice, double elapsed_seconds = 0);
  Failure time_out() const;
  void note_failure(const Failure& failure);
  void cancel(const Failure& reason, aclrtStream also = nullptr);
  void check_chip_is_well(const Job& job) const;
  void finish(Job& job, bool has_failed);
  void release();

  const uint32_t size_;
  const uint32_t rank_;
  const int32_t device_;
  const Timeout timeout_;
  const unsigned forks_ = fork_count();
  std::mutex& queuing_mutex_;
  aclrtContext context_ = nullptr;
  OwnedStream stream_;
  nb::object handle_object_;
  CommHandle* handle_ = nullptr;

  // Guarded by queuing_mutex_: where the last call went, and its event if it has one.
  aclrtStream last_stream_ = nullptr;
  SharedEvent last_event_;
  SharedEvent direct_event_;  // Follows the last direct call, once a job has been queued behind it.

  Jobs jobs_;
  StagingPool pool_;
  std::optional<Failure> failure_;
  mutable bool is_failure_known_ = false;  // It has been raised.
  // Threads inside a call. The last one out of a closed communicator frees it.
  size_t visitors_ = 0;
  bool is_closed_ = false;
  bool is_cancelled_ = false;
  bool may_still_run_ = false;  // An abort was refused, so no buffer can ever be let go.
  bool has_janitor_ = false;
};

// Python's Work.
struct Work {
  nb::object communicator;
  std::shared_ptr<Job> job;
  nb::object result;

  nb::object wait() const;
};

void bind_methods(nb::class_<Communicator>& type);

}  // namespace hccl4py
