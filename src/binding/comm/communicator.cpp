#include "comm/communicator.h"

#include <algorithm>
#include <set>
#include <thread>

#include "flat/flat.h"

namespace hccl4py {
namespace {

Failure cancellation(const char* explanation, uint32_t rank) {
  return {HCCL_E_UNAVAIL, "", explanation, std::nullopt, rank};
}

void check_reachable(const Array& on_device) {
  if (!the_library.is_engine() || on_device.bytes() == 0) return;
  aclrtPtrAttributes attributes{};
  the_library.aclrtPointerGetAttributes(on_device.data, &attributes);
  if (attributes.location.type != ACL_MEM_LOCATION_TYPE_DEVICE) {
    raise(PyExc_ValueError, on_device.name,
          " is on an NPU, but the back end is the host engine; unset HCCL4PY_BACKEND, or move it "
          "to the CPU");
  }
}

// For memory that a device may yet write to.
template <class T>
void keep_for_ever(T&& value) {
  static auto& kept = *new std::vector<std::remove_cvref_t<T>>;
  kept.push_back(std::forward<T>(value));
}

}  // namespace

// A thread's stay inside the communicator, with its context current.
class Communicator::Visit {
 public:
  explicit Visit(Communicator& communicator)
      : communicator_(communicator), context_(communicator.context_) {
    ++communicator_.visitors_;
  }
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;
  ~Visit() {
    if (--communicator_.visitors_ == 0 && communicator_.is_closed_) communicator_.release();
  }

 private:
  Communicator& communicator_;
  ContextScope context_;
};

Communicator::Communicator(uint32_t size, nb::handle root_info, nb::handle table, uint32_t rank,
                           int32_t device, Timeout timeout, nb::handle config)
    : size_(size),
      rank_(rank),
      device_(device),
      timeout_(timeout),
      queuing_mutex_(queuing_mutex(device)) {
  ConfigImage image(config);
  if (timeout) image.allow_waits_of(*timeout);
  {
    const WithoutGil released;
    start_runtime();
    int32_t current = -1;
    if (the_library.aclrtGetDevice(&current) != ACL_SUCCESS || current != device) {
      recent_explanation();
      call(the_library.aclrtSetDevice, device);
    }
    call(the_library.aclrtGetCurrentContext, &context_);
    stream_ = create_stream();
  }
  handle_object_ = table.is_none() ? init_from_root_info(size, root_info, rank, image, timeout)
                                   : init_from_table(table, rank, image, timeout);
  handle_ = CommHandle::in(handle_object_);
}

Communicator::~Communicator() {
  if (forks_ == fork_count()) {
    const nb::error_scope pending_exception;
    abandon();
  }
}

void Communicator::refuse_use() const {
  if (forks_ != fork_count()) {
    throw cancellation(
        "the communicator belongs to the parent process and cannot be used after fork; make a new "
        "one",
        rank_);
  }
  is_failure_known_ = true;
  if (failure_) throw Failure(*failure_);
  throw Failure{HCCL_E_PTR, "", "the communicator is closed", std::nullopt, rank_};
}

nb::object Communicator::submit(std::span<Operand> operands, nb::handle result, Mode mode,
                                Launch launch) {
  check_usable();
  const Visit visit(*this);
  const auto is_plain = [&](const Operand& operand) {
    const Array& array = operand.array;
    return operand.divisor == 1 &&
           (!array.device || (array.kind == Array::Kind::kDeviceArray && *array.device == device_));
  };
  if (mode.is_async || !mode.stream.is_none() || !jobs_.empty() || visitors_ > 1 ||
      the_library.needs_device_memory || !std::ranges::all_of(operands, is_plain)) {
    return run_as_job(operands, result, mode, launch);
  }
  run_directly(launch);
  return nb::borrow(result);
}

[[gnu::noinline]] nb::object Communicator::run_as_job(std::span<Operand> operands,
                                                      nb::handle result, Mode mode, Launch launch) {
  aclrtStream stream = choose_stream(operands, mode);
  await_averages(operands);
  const bool is_blocking = !mode.is_async && mode.stream.is_none();
  nb::object npu_average;
  for (Operand& operand : operands) {
    if (!is_blocking) operand.array.pin();
    if (operand.array.is_npu_tensor() && std::exchange(operand.divisor, 1) != 1)
      npu_average = operand.array.object;
  }
  // The result is held first: an operand may be its only owner, and an abort frees those.
  Work work{nb::find(*this), nullptr, nb::borrow(result)};
  work.job = start_job(operands, stream, launch);
  work.job->is_stream_given = !mode.stream.is_none();
  if (npu_average) {
    // torch divides on the same stream, and an empty job marks the end of that.
    npu_average.attr("div_")(size_);
    work.job = start_job({}, stream_of(nb::none()), [](HcclComm /*comm*/, aclrtStream /*on*/) {});
  }
  if (is_blocking) return work.wait();
  start_janitor();
  return nb::cast(work);
}

void Communicator::start_janitor() {
  if (std::exchange(has_janitor_, true)) return;
  try {
    package_attribute("_janitor", "start")(nb::find(*this));
  } catch (const nb::python_error& error) {
    has_janitor_ = false;
    // With no thread to be had, the work is still finished by a wait or by a later call.
    if (!error.matches(PyExc_RuntimeError)) throw;
  }
}

nb::object Work::wait() const {
  auto& owner = nb::cast<Communicator&>(communicator);
  if (!job->is_finished) owner.wait(job);
  if (job->has_failed) owner.refuse_use();
  return result;
}

// Also refuses the arrays that cannot go on that stream.
aclrtStream Communicator::choose_stream(std::span<Operand> operands, Mode mode) {
  const bool is_given = !mode.stream.is_none();
  bool has_npu_tensor = false;
  for (const Operand& operand : operands) {
    const Array& array = operand.array;
    if (array.device) {
      if (*array.device != device_) {
        raise(PyExc_ValueError, array.name, " is on device ", *array.device,
              ", but this communicator is on device ", device_, "; move it there");
      }
      if (array.kind != Array::Kind::kDeviceArray) check_reachable(array);
      has_npu_tensor |= array.is_npu_tensor();
    } else if (is_given && array && the_library.needs_device_memory) {
      raise(PyExc_ValueError, array.name,
            " is in host memory, and would need staging, which stream= does not allow; use "
            "comm.empty or an NPU tensor");
    }
    if (is_given && operand.divisor != 1) {
      raise(PyExc_ValueError,
            "op='avg' cannot be used with stream=, since its division would not be on that stream; "
            "sum, and divide there");
    }
  }
  return is_given || has_npu_tensor ? stream_of(mode.stream) : stream_.get();
}

// None stands for torch's current stream.
aclrtStream Communicator::stream_of(nb::handle given) const {
  static constinit Imported stream_address("hccl4py._tensors", "stream_address");
  void* const stream = to_address((*stream_address)(given, device_), "stream");
  if (stream == nullptr) throw Failure{HCCL_E_PTR, "", "stream is null", std::nullopt, rank_};
  return stream;
}

// An average is divided by the host, so a call that touches one has to wait for that.
void Communicator::await_averages(std::span<const Operand> operands) {
  reap();
  std::shared_ptr<Job> latest;
  for (const auto& job : jobs_) {
    for (const Operand& earlier : job->operands) {
      const auto overlaps = [&](const Operand& operand) { return earlier.overlaps(operand); };
      if (earlier.divisor != 1 && std::ranges::any_of(operands, overlaps)) latest = job;
    }
  }
  if (latest) wait(latest);
  check_usable();
}

// Needs queuing_mutex_, and not the GIL.
void Communicator::follow_last_call(aclrtStream stream) {
  if (last_stream_ == nullptr) return;
  // A caller's stream may be gone by now, but only a direct call, on our own, lacks its event.
  if (!last_event_) direct_event_ = last_event_ = record_event(last_stream_);
  if (stream != last_stream_) call(the_library.aclrtStreamWaitEvent, stream, last_event_.get());
}

// Needs the same. Returns the library's refusal, if it refuses the call: the communicator is then
// still usable. Throws if the call was queued only in part.
std::optional<Failure> Communicator::queue(Job& job, HcclComm comm, const Staging& staging,
                                           Launch launch) {
  try {
    follow_last_call(job.stream);
    staging.queue_uploads(job.stream);
    launch(comm, job.stream);
  } catch (const Failure& failure) {
    // The uploads still use their buffers, so an event has to say when those are free.
    if (!staging.buffers.empty()) job.event = record_event(job.stream);
    return failure;
  }
  staging.queue_downloads(job.stream);
  last_stream_ = job.stream;
  last_event_ = job.event = record_event(job.stream);
  return std::nullopt;
}

// The common case, with no allocation: the GIL is released once, for the call and its wait.
void Communicator::run_directly(Launch launch) {
  const WaitTarget target{stream_.get()};
  HcclComm comm = handle_->pointer;
  bool is_queued = false;
  try {
    bool is_over = false;
    {
      const WithoutGil released;
      {
        const std::lock_guard lock(queuing_mutex_);
        if (last_stream_ != target.stream) [[unlikely]]
          follow_last_call(target.stream);
        launch(comm, target.stream);
        last_stream_ = target.stream;
        last_event_.reset();
        direct_event_.reset();
      }
      is_queued = true;
      is_over = target.wait_slice();
    }
    if (!is_over)
      keep_waiting(target.stream, [this] { return wait_for_direct_call(); }, kSliceMs / 1000.0);
  } catch (const Failure& failure) {
    if (!is_queued) throw;
    note_failure(failure);
    refuse_use();
  }
  // An abort by another thread may have dropped the call.
  if (is_cancelled_) refuse_use();
}

// One slice. What other threads have queued since must not hold this call up.
bool Communicator::wait_for_direct_call() {
  std::unique_lock lock(queuing_mutex_);
  const SharedEvent event = direct_event_;
  lock.unlock();
  return WaitTarget{stream_.get(), event.get()}.wait_slice();
}

std::shared_ptr<Job> Communicator::start_job(std::span<Operand> operands, aclrtStream stream,
                                             Launch launch) {
  const auto job = std::make_shared<Job>();
  job->stream = stream;
  std::optional<Failure> refusal;
  {
    // Holding the lock from here until the job is listed keeps the list in the order of the calls.
    std::unique_lock lock(queuing_mutex_, std::defer_lock);
    {
      const WithoutGil released;
      lock.lock();
    }
    check_usable();
    Staging staging;
    if (the_library.needs_device_memory) staging.prepare(operands, pool_, jobs_);
    HcclComm comm = handle_->pointer;
    try {
      const WithoutGil released;
      refusal = queue(*job, comm, staging, launch);
    } catch (const Failure& failure) {
      lock.unlock();
      cancel(failure, stream);
      throw;
    }
    job->buffers = std::move(staging.buffers);
    if (!refusal)
      job->operands.assign(std::make_move_iterator(operands.begin()),
                           std::make_move_iterator(operands.end()));
    if (job->event) jobs_.push_back(job);
  }
  if (refusal) throw Failure(*refusal);
  if (is_cancelled_ || is_closed_) cancel(cancellation("the communicator was aborted", rank_));
  return job;
}

bool Communicator::reap() {
  if (jobs_.empty() || forks_ != fork_count()) return false;
  const Visit visit(*this);
  while (!jobs_.empty()) {
    const std::shared_ptr<Job> job = jobs_.front();
    try {
      aclrtEventRecordedStatus status = ACL_EVENT_RECORDED_STATUS_NOT_READY;
      call(the_library.aclrtQueryEventStatus, job->event.get(), &status);
      // Only a synchronise reports a failure.
      if (status != ACL_EVENT_RECORDED_STATUS_COMPLETE ||
          !WaitTarget{job->stream, job->event.get()}.wait_slice(1))
        break;
      if (!the_library.is_engine()) check_chip_is_well(*job);
      for (const Operand& operand : job->operands) {
        if (!failure_) deliver(operand);
      }
    } catch (const Failure& caught) {
      note_failure(caught);
    }
    jobs_.pop_front();
    finish(*job, failure_.has_value());
  }
  return !jobs_.empty();
}

// Huawei does not promise that an event reports the failure of the work before it.
void Communicator::check_chip_is_well(const Job& job) const {
  if (!job.is_stream_given && jobs_.size() == 1) WaitTarget{job.stream}.wait_slice(1);
  HcclResult code = HCCL_SUCCESS;
  if (handle_->pointer != nullptr &&
      the_library.HcclGetCommAsyncError(handle_->pointer, &code) == HCCL_SUCCESS) {
    check(the_library.HcclGetCommAsyncError, code, handle_->pointer);
  }
}

void Communicator::finish(Job& job, bool has_failed) {
  job.has_failed = has_failed;
  job.is_finished = true;
  job.event.reset();
  if (may_still_run_) keep_for_ever(std::pair(std::move(job.operands), std::move(job.buffers)));
  job.buffers.clear();
  // Last, since letting go of an array can run any Python code.
  const std::vector<Operand> released = std::exchange(job.operands, {});
}

bool Communicator::wait_for_oldest() {
  if (jobs_.empty()) return false;
  wait(std::shared_ptr(jobs_.front()));
  return true;
}

void Communicator::wait(const std::shared_ptr<Job>& job) {
  if (forks_ != fork_count()) refuse_use();
  const Visit visit(*this);
  while (reap() && !job->is_finished) {
    // One at a time, so that the time-out bounds each wait for peers.
    const std::shared_ptr<Job> oldest = jobs_.front();
    const SharedEvent event = oldest->event;
    try {
      keep_waiting(oldest->stream,
                   [&] { return WaitTarget{oldest->stream, event.get()}.wait_slice(); });
    } catch (const Failure& failure) {
      note_failure(failure);
      if (!jobs_.empty() && jobs_.front() == oldest) {
        jobs_.pop_front();
        finish(*oldest, true);
      }
    }
  }
  // Another thread has taken the job, and is still aborting its stream.
  while (!job->is_finished) {
    const WithoutGil released;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void Communicator::keep_waiting(aclrtStream stream, const Slice& slice, double elapsed_seconds) {
  const Deadline deadline(timeout_, elapsed_seconds);
  wait_in_slices(slice, [&] {
    try {
      check_signals();
    } catch (const nb::python_error&) {
      cancel(cancellation("an earlier call was interrupted, which aborted the communicator", rank_),
             stream);
      is_failure_known_ = true;
      throw;
    }
    if (!is_cancelled_ && !deadline.has_passed()) return;
    cancel(is_cancelled_ ? cancellation("the communicator was aborted", rank_) : time_out(),
           stream);
    throw Failure(*failure_);
  });
}

Failure Communicator::time_out() const {
  const std::string setting = text_of(nb::str("timeout={:g} s").format(timeout_.value_or(0)));
  Failure failure{HCCL_E_TIMEOUT, "", "the other ranks did not all take part within " + setting,
                  std::nullopt, rank_};
  // The engine can say who is missing, and tells the other ranks.
  HcclResult code = HCCL_SUCCESS;
  if (the_library.Hccl4pyCommExpire(handle_->pointer, setting.c_str()) == HCCL_SUCCESS &&
      the_library.HcclGetCommAsyncError(handle_->pointer, &code) == HCCL_SUCCESS &&
      code != HCCL_SUCCESS) {
    failure.result = code;
    failure.explanation = recent_explanation();
  }
  return failure;
}

void Communicator::note_failure(const Failure& failure) {
  if (!failure_) failure_ = refine(failure, handle_->pointer);
}

// Afterwards nothing that was queued touches a buffer.
void Communicator::cancel(const Failure& reason, aclrtStream also) {
  reap();
  note_failure(reason);
  is_cancelled_ = true;
  std::set<aclrtStream> streams{stream_.get(), also};
  // Taken first, so that no other thread mistakes a dropped job for a finished one.
  const Jobs dropped = std::exchange(jobs_, {});
  for (const auto& job : dropped) streams.insert(job->stream);
  streams.erase(nullptr);
  for (aclrtStream stream : streams) may_still_run_ |= !abort_stream(stream);
  for (const auto& job : dropped) finish(*job, true);
}

bool Communicator::dismiss_janitor() {
  has_janitor_ = !jobs_.empty();
  return !has_janitor_;
}

void Communicator::give_scratch(Operand& operand, size_t bytes) {
  check_usable();
  const Visit visit(*this);
  operand.staging = pool_.take(std::max<size_t>(bytes, 1));
  operand.address = operand.staging->on_device();
}

void Communicator::close() {
  if (is_closed_ || forks_ != fork_count()) return;
  const Visit visit(*this);
  try {
    while (!failure_ && wait_for_oldest()) {
    }
    // Another thread's direct call.
    if (!failure_)
      keep_waiting(stream_.get(), [this] { return WaitTarget{stream_.get()}.wait_slice(); });
  } catch (const Failure& failure) {
    note_failure(failure);
  } catch (const nb::python_error&) {
    is_closed_ = true;
    throw;
  }
  is_closed_ = true;
  if (!failure_) return;
  cancel(*failure_);
  // Only a failure that nobody has been told of is raised here.
  if (!is_failure_known_) refuse_use();
}

void Communicator::abort() {
  if (is_closed_ || forks_ != fork_count()) return;
  const Visit visit(*this);
  is_closed_ = true;
  if (visitors_ > 1 || reap()) cancel(cancellation("the communicator was aborted", rank_));
}

void Communicator::abandon() {
  if (is_closed_ || forks_ != fork_count()) return;
  const bool is_unfinished = reap();
  if (failure_ ? !is_failure_known_ : is_unfinished) {
    PySys_FormatStderr(
        "hccl4py: rank %u never closed its communicator, nor waited for a call that %s%s\n", rank_,
        failure_ ? "failed: " : "is now dropped", failure_ ? failure_->what() : "");
  }
  abort();
}

void Communicator::release() {
  if (!stream_) return;
  OwnedStream stream = std::move(stream_);
  try {
    if (handle_ != nullptr && handle_->pointer != nullptr) destroy_comm(handle_object_);
  } catch (const Failure&) {  // NOLINT(bugprone-empty-catch): nothing more can be done for it.
  }
  last_event_.reset();
  direct_event_.reset();
  // Destroying a stream waits for its work.
  if (may_still_run_) return keep_for_ever(std::pair(std::move(stream), std::move(pool_)));
  pool_.clear();
}

}  // namespace hccl4py
