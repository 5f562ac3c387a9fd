// A communicator's life: opening, failing and closing.
#include "comm/communicator.h"

#include <nanobind/stl/optional.h>

#include <cmath>

#include "flat/flat.h"
#include "queue/completion_thread.h"

namespace hccl4py {

Communicator::Communicator(uint32_t size, nb::handle root_info, nb::handle table, uint32_t rank,
                           int32_t device, const InitOptions& options, nb::handle config)
    : size_(size), rank_(rank), device_(device), timeout_(options.timeout), owns_handle_(true) {
  ConfigImage image(config);
  if (timeout_) image.allow_waits_of(*timeout_);
  enter_device();
  const ContextScope scope(context_);
  handle_object_ = table.is_none()
                       ? flat::init_from_root_info(size, root_info, rank, image, options)
                       : flat::init_from_table(table, rank, image, options);
  handle_ = CommHandle::in(handle_object_);
  read_membership();
}

Communicator::Communicator(nb::handle handle, Timeout timeout, bool owns_handle)
    : timeout_(timeout), owns_handle_(owns_handle) {
  const Library& table = library();
  open_chip_trace();
  HcclComm comm = to_comm(handle, "");
  if (comm == nullptr) throw Failure{HCCL_E_PTR, "", "handle is null"};
  call(table.HcclGetRankSize, comm, &size_);
  call(table.HcclGetRankId, comm, &rank_);
  // HCCL cannot say which device a communicator is on.
  if (Hccl4pyMember self{}; table.Hccl4pyCommGetMember(comm, rank_, &self) == HCCL_SUCCESS) {
    device_ = self.device;
  } else {
    call(table.aclrtGetDevice, &device_);
  }
  enter_device();
  handle_object_ =
      CommHandle::in(handle) != nullptr ? nb::borrow(handle) : nb::cast(CommHandle{comm});
  handle_ = CommHandle::in(handle_object_);
  read_membership();
}

Communicator::~Communicator() {
  const nb::error_scope pending_exception;
  last_watch_ = 0;  // A callback that could still use it would be keeping it alive.
  leave(0);
}

// A thread that has a device keeps it: torch_npu caches that, and would miss a change.
void Communicator::enter_device() {
  const WithoutGil released;
  start_runtime();
  aclrtContext own = nullptr;
  int32_t current = -1;
  if (the_library.aclrtGetCurrentContext(&own) != ACL_SUCCESS ||
      the_library.aclrtGetDevice(&current) != ACL_SUCCESS || current != device_) {
    recent_explanation();
    call(the_library.aclrtSetDevice, device_);
  }
  const aclError code = the_library.aclrtGetCurrentContext(&context_);
  if (own != nullptr) call(the_library.aclrtSetCurrentContext, own);
  check(the_library.aclrtGetCurrentContext, code);
  const ContextScope scope(context_);
  ordering_.lane(LaneId::kCollectives);
}

void Communicator::read_membership() {
  if (the_library.is_engine()) register_known_elements();
  name_ = name_of(handle_->pointer).value_or("");
  local_rank_ = static_cast<uint32_t>(device_);  // On a chip, each rank has a device of its own.
  job_ranks_ = job_ranks_of(handle_->pointer);
  if (Hccl4pyMember self{};
      the_library.Hccl4pyCommGetMember(handle_->pointer, rank_, &self) == HCCL_SUCCESS)
    local_rank_ = self.localRank;
}

Failure Communicator::own_failure(uint32_t result, std::string explanation) const {
  Failure failure{result, "", std::move(explanation), std::nullopt, rank_};
  failure.communicator = name_;
  failure.job_ranks = job_ranks_;
  return failure;
}

void Communicator::refuse_use() const {
  if (forks_ != fork_count) {
    throw own_failure(HCCL_E_UNAVAIL,
                      "the communicator belongs to the parent process and cannot be used after "
                      "fork; make a new one");
  }
  if (state_ == State::kOpen && OpenGroup::current() != nullptr) {
    throw own_failure(
        HCCL_E_NOT_SUPPORT,
        "a Communicator's methods cannot be called between group_start and group_end; "
        "use the flat API there, or batch_send_recv");
  }
  is_failure_known_ = true;
  if (failure_) throw Failure(*failure_);
  throw own_failure(HCCL_E_PTR, "the communicator is closed");
}

void Communicator::note_failure(const Failure& failure) {
  if (failure_) return;
  failure_ = refine(failure, handle_->pointer);
  failure_->rank = rank_;
  failure_->communicator = name_;
  failure_->job_ranks = job_ranks_;
  if (state_ == State::kOpen) state_ = State::kFailed;
}

// Waits for the requests made so far, or until one fails, and then for their futures' callbacks.
bool Communicator::drain(Timeout limit) {
  const std::vector<RequestPtr> last = ordering_.newest();
  const Deadline deadline(limit);
  // In slices, since a failure in one lane makes it pointless to wait for another.
  for (StallClock clock; !failure_ && !wait(last, clock, deadline.slice_ms() / 1000.0);
       advance_all()) {
    if (deadline.has_passed()) return false;
  }
  if (last_watch_ == 0 || failure_) return true;
  CompletionThread::instance().await_callbacks();
  hooks.join_callbacks(nb::find(*this), limit);
  return true;
}

nb::object Communicator::shrink() {
  if (is_closed() && forks_ == fork_count)
    throw own_failure(HCCL_E_PTR, "the communicator is closed; shrink it before that");
  if (forks_ != fork_count || OpenGroup::current() != nullptr) refuse_use();
  if (the_library.needs_device_memory) {
    throw own_failure(HCCL_E_NOT_SUPPORT,
                      "HCCL has no way to shrink a communicator, on a chip or in rehearsal; "
                      "restart the job from a checkpoint");
  }
  const UseScope in_use(*this);
  cancel(own_failure(HCCL_E_UNAVAIL, "the communicator has been shrunk; use the new one"));
  is_failure_known_ = true;
  // Closed first, so that no other thread shrinks it too. The scope keeps the handle alive.
  state_ = State::kClosed;
  const auto timeout_ms =
      static_cast<uint64_t>(std::ceil(std::min(timeout_.value_or(0), 1e6) * 1000));
  const auto run = [comm = handle_->pointer, timeout_ms] {
    HcclComm shrunk = nullptr;
    const auto& function = the_library.Hccl4pyCommShrink;
    check(function, function(comm, timeout_ms, &shrunk), comm);
    return std::vector{shrunk};
  };
  return nb::cast(CommHandle{run_init(run, {}).front()});
}

void Communicator::close() {
  if (state_ == State::kClosed || forks_ != fork_count) return;
  const UseScope in_use(*this);
  try {
    // Callbacks, and other threads, may add more.
    do {
      drain(std::nullopt);
    } while (!failure_ && !ordering_.is_idle());
  } catch (const nb::python_error&) {
    state_ = State::kClosed;
    throw;
  }
  state_ = State::kClosed;
  if (!failure_) return;
  cancel(*failure_);
  // Only a failure that nobody has been told of is raised here.
  if (!is_failure_known_) refuse_use();
}

void Communicator::abort() {
  if (state_ == State::kClosed || forks_ != fork_count) return;
  const UseScope in_use(*this);
  state_ = State::kClosed;
  advance_all();
  if (!ordering_.is_idle()) cancel(own_failure(HCCL_E_UNAVAIL, "the communicator was aborted"));
}

void Communicator::leave(double grace_seconds) {
  if (state_ == State::kClosed || forks_ != fork_count) return;
  {
    const UseScope in_use(*this);
    // Calls that other threads go on making must not keep the program alive.
    const uint64_t horizon = ordering_.last_number();
    advance_all();
    for (uint64_t before = ordering_.progress(horizon);
         !drain(grace_seconds) && before != ordering_.progress(horizon);)
      before = ordering_.progress(horizon);
    // Once more, for what the callbacks have queued.
    if (last_watch_ != 0 && ordering_.progress(horizon) == 0) drain(grace_seconds);
    if (failure_ ? !is_failure_known_ : !ordering_.is_idle()) {
      PySys_FormatStderr(
          "hccl4py: rank %u left its communicator without waiting for a call that %s%s\n", rank_,
          failure_ ? "failed: " : "is now dropped", failure_ ? failure_->what() : "");
    }
  }
  abort();
}

// What a closed communicator still owns. Its HcclComm goes first.
struct Communicator::Teardown {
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

void Communicator::release() {
  std::vector<OwnedStream> streams = ordering_.take_streams();
  if (streams.empty()) return;
  std::unique_ptr<Teardown> teardown(new Teardown{handle_object_, owns_handle_, may_still_run_,
                                                  context_, std::move(streams), std::move(pool_),
                                                  std::move(retained_)});
  // A destroy must not become part of the program's group.
  if (OpenGroup* const group = OpenGroup::current()) group->keep(std::move(teardown));
}

}  // namespace hccl4py
