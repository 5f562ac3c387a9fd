#include "abi/waiting.h"

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

namespace hccl4py {
namespace {

// Shared by the caller and the init thread, either of which may go first.
struct InitState {
  std::atomic<HcclResult> verdict{HCCL_SUCCESS};  // Written by the caller; relaxed.
  int32_t job_rank = -1;                          // Written before the thread starts.
  std::mutex mutex;                               // Guards the rest.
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

void perform_init(InitState& state, aclrtContext context,
                  const std::function<std::vector<HcclComm>()>& init) {
  std::vector<HcclComm> comms;
  std::exception_ptr failure;
  try {
    if (context != nullptr) call(the_library.aclrtSetCurrentContext, context);
    const auto verdict = [](void* shared) {
      return static_cast<InitState*>(shared)->verdict.load(std::memory_order_relaxed);
    };
    const Hccl4pyInitOptions options{verdict, &state, state.job_rank};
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

bool abort_stream(aclrtStream stream) {
  const WithoutGil released;
  const bool is_aborted = the_library.aclrtStreamAbort(stream) == ACL_SUCCESS;
  recent_explanation();
  return is_aborted;
}

std::vector<HcclComm> run_init(std::function<std::vector<HcclComm>()> init,
                               const InitOptions& options) {
  using std::chrono::milliseconds;
  aclrtContext context = nullptr;
  // With no context, the library itself says whether it needs one.
  if (library().aclrtGetCurrentContext(&context) != ACL_SUCCESS) recent_explanation();
  const auto state = std::make_shared<InitState>();
  state->job_rank = options.job_rank;
  std::thread thread;
  try {
    thread = std::thread(
        [state, context, init = std::move(init)] { perform_init(*state, context, init); });
  } catch (const std::system_error& error) {
    throw Failure{
        HCCL_E_UNAVAIL, "",
        std::string("cannot start a thread for the init (see ulimit -u and ulimit -v): ") +
            error.what()};
  }
  const Deadline deadline(options.timeout);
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
    throw;
  }
  thread.join();
  if (state->failure) std::rethrow_exception(state->failure);
  return state->comms;
}

}  // namespace hccl4py
