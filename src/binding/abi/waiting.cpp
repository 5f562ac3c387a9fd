#include "abi/waiting.h"

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

#include "abi/group.h"
#include "fork.h"

namespace hccl4py {
namespace {

// Shared by the caller and the init thread, either of which may finish first.
struct InitState {
  std::atomic<HcclResult> verdict{HCCL_SUCCESS};  // Written by the caller; relaxed.
  InitOptions options;  // Written before the thread starts, like `context`.
  aclrtContext context = nullptr;
  std::mutex mutex;  // Guards the rest.
  std::condition_variable finished;
  bool is_done = false;
  bool is_abandoned = false;
  std::vector<HcclComm> comms;
  std::exception_ptr failure;

  bool wait(std::chrono::milliseconds time) {
    const WithoutGil released;
    std::unique_lock lock(mutex);
    return finished.wait_for(lock, time, [&] { return is_done; });
  }

  void destroy_if_abandoned() {
    if (!is_abandoned) return;
    for (HcclComm comm : std::exchange(comms, {})) the_library.HcclCommDestroy(comm);
  }

  void abandon() {
    const WithoutGil released;
    const std::lock_guard lock(mutex);
    is_abandoned = true;
    destroy_if_abandoned();
  }
};

// Inits that their callers gave up on, and that may still be under way. The GIL guards the list.
using Abandoned = std::vector<std::shared_ptr<InitState>>;

// A chip allows one init on a device at a time.
void await_abandoned(aclrtContext context, const Deadline& deadline) {
  for (const auto& earlier : Abandoned(per_process<Abandoned>())) {
    if (earlier->context != context) continue;
    for (; !earlier->wait(std::chrono::milliseconds(20)); check_signals()) {
      if (deadline.has_passed()) {
        throw Failure{
            HCCL_E_TIMEOUT, "",
            "an earlier init on this device, which cannot be cancelled, was still under way "
            "at the end of the timeout argument"};
      }
    }
    std::erase(per_process<Abandoned>(), earlier);
  }
}

void perform_init(InitState& state, const std::function<std::vector<HcclComm>()>& init) {
  std::vector<HcclComm> comms;
  std::exception_ptr failure;
  try {
    if (state.context != nullptr) call(the_library.aclrtSetCurrentContext, state.context);
    const auto verdict = [](void* shared) {
      return static_cast<InitState*>(shared)->verdict.load(std::memory_order_relaxed);
    };
    const InitOptions& given = state.options;
    const Hccl4pyInitOptions options{verdict,
                                     &state,
                                     given.job_rank,
                                     given.parent,
                                     given.parent_ranks.data(),
                                     static_cast<uint32_t>(given.parent_ranks.size()),
                                     given.job,
                                     given.job_ranks.data(),
                                     static_cast<uint32_t>(given.job_ranks.size()),
                                     false};
    the_library.Hccl4pySetInitOptions(&options);
    comms = init();
  } catch (...) {
    failure = std::current_exception();
  }
  const std::lock_guard lock(state.mutex);
  state.comms = std::move(comms);
  state.failure = failure;
  state.is_done = true;
  state.destroy_if_abandoned();
  state.finished.notify_all();
}

}  // namespace

bool WaitTarget::is_complete() const {
  if (event != nullptr) {
    aclrtEventRecordedStatus status = ACL_EVENT_RECORDED_STATUS_NOT_READY;
    call(the_library.aclrtQueryEventStatus, event, &status);
    return status == ACL_EVENT_RECORDED_STATUS_COMPLETE;
  }
  aclrtStreamStatus status = ACL_STREAM_STATUS_NOT_READY;
  call(the_library.aclrtStreamQuery, stream, &status);
  return status == ACL_STREAM_STATUS_COMPLETE;
}

// The pauses grow with the wait, so they lengthen the wait by at most an eighth.
bool WaitTarget::poll(int32_t milliseconds) const {
  using namespace std::chrono_literals;
  for (const Clock::time_point start = Clock::now(); !is_complete();) {
    const Clock::duration waited = Clock::now() - start;
    if (waited >= std::chrono::milliseconds(milliseconds)) return false;
    if (waited < 400us) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(waited / 8);
    }
  }
  return true;
}

bool abort_stream(aclrtStream stream) {
  const WithoutGil released;
  const bool is_aborted = the_library.aclrtStreamAbort(stream) == ACL_SUCCESS;
  recent_explanation();
  return is_aborted;
}

std::vector<HcclComm> run_init(std::function<std::vector<HcclComm>()> init,
                               const InitOptions& options) {
  using std::chrono::milliseconds;
  if (OpenGroup::current() != nullptr)
    throw Failure{
        HCCL_E_NOT_SUPPORT, "",
        "only init_rank and init_cluster, and their _config forms, make a communicator in a group"};
  open_chip_trace();
  const auto state = std::make_shared<InitState>();
  state->options = options;
  // With no context, the library itself says whether it needs one.
  if (library().aclrtGetCurrentContext(&state->context) != ACL_SUCCESS) recent_explanation();
  const Deadline deadline(options.timeout);
  await_abandoned(state->context, deadline);
  std::thread thread;
  try {
    thread = std::thread([state, init = std::move(init)] { perform_init(*state, init); });
  } catch (const std::system_error& error) {
    throw Failure{
        HCCL_E_UNAVAIL, "",
        std::string("cannot start a thread for the init (see ulimit -u and ulimit -v): ") +
            error.what()};
  }
  try {
    while (!state->wait(milliseconds(20))) {
      check_signals();
      if (!deadline.has_passed()) continue;
      // The engine ends the init itself, and can say who is missing.
      state->verdict.store(HCCL_E_TIMEOUT, std::memory_order_relaxed);
      if (!the_library.is_engine())
        throw Failure{HCCL_E_TIMEOUT, "",
                      "the ranks did not all arrive within the timeout argument"};
    }
  } catch (...) {
    state->verdict.store(HCCL_E_UNAVAIL, std::memory_order_relaxed);
    // Gives the engine a moment to tell the other ranks.
    if (the_library.is_engine()) state->wait(milliseconds(80));
    state->abandon();
    thread.detach();
    if (the_library.is_chip) per_process<Abandoned>().push_back(state);
    throw;
  }
  thread.join();
  if (state->failure) std::rethrow_exception(state->failure);
  follow_device();  // As the init would have done, had it run in this thread.
  return state->comms;
}

}  // namespace hccl4py
