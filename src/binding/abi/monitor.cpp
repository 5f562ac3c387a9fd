#include "abi/monitor.h"

#include <cstdio>
#include <map>
#include <mutex>
#include <tuple>

#include "abi/method.h"
#include "fork.h"

namespace hccl4py {
namespace {

using namespace std::chrono_literals;

// How long a call that the chip has finished waits for its comparison. After that, a disagreement
// is raised by a later call.
constexpr Clock::duration kComparisonTime = 50ms;
// Such waits would turn every broadcast into a barrier, which on a chip it is not. So they may take
// a twentieth of the time, after a first 0.2 s. A wait that is this short is always allowed.
constexpr Clock::duration kShortWait = 2ms;
constexpr int kWaitShare = 20;
constexpr Clock::duration kFirstWaits = 200ms;
// How long the chip has to disprove a verdict. A peer may have ended just after doing its part.
constexpr Clock::duration kDisproofTime = 2s;
// A twin that is further behind the chip has lost its connections.
constexpr Clock::duration kLongestLag = 30s;
constexpr uint64_t kMostCallsBehind = 100'000;

struct Registry {
  std::mutex mutex;
  std::map<HcclComm, std::shared_ptr<Monitor>> monitors;
};

const Method kMeeting("init", "", 0);

// While it lives, this thread's inits make twins.
class TwinInits {
 public:
  explicit TwinInits(Hccl4pyInitOptions options = {}) {
    options.isTwin = true;
    engine_library().Hccl4pySetInitOptions(&options);
  }
  TwinInits(const TwinInits&) = delete;
  TwinInits& operator=(const TwinInits&) = delete;
  ~TwinInits() { the_engine.Hccl4pySetInitOptions(nullptr); }
};

// The engine polls this in the caller's thread, while the twins meet.
struct InitWatch {
  static HcclResult verdict(void* argument) {
    const auto& self = *static_cast<InitWatch*>(argument);
    const WithGil gil(self.thread);
    if (PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0) return HCCL_E_UNAVAIL;
    return self.deadline.has_passed() ? HCCL_E_TIMEOUT : HCCL_SUCCESS;
  }

  Deadline deadline;
  PyThreadState* thread = PyThreadState_Get();
};

}  // namespace

HcclRootInfo Monitor::make_root_info() {
  const TwinInits scope;
  HcclRootInfo info{};
  check_engine(the_engine.HcclGetRootInfo(&info));
  return info;
}

Monitor::Monitor(HcclComm comm) {
  call(the_library.HcclGetRankId, comm, &blank_.rank.emplace());
  blank_.communicator = name_of(comm);
}

Monitor::~Monitor() {
  // A twin that is behind may have lost its connections, and must not wait to say goodbye.
  if (is_behind_by(kComparisonTime)) the_engine.Hccl4pyTwinStop(&twin_, nullptr, "a rank has left");
  the_engine.HcclCommDestroy(twin_.comm);
  if (twin_.stream != nullptr) the_engine.aclrtDestroyStreamForce(twin_.stream);
  recent_explanation(the_engine);
}

void Monitor::meet(int32_t device, const Meeting& meeting) {
  blank_.job_ranks = meeting.job_ranks;
  const uint32_t rank = blank_.rank.value_or(0);
  const auto size = static_cast<uint32_t>(meeting.job_ranks.size());
  HcclCommConfig config;
  HcclCommConfigInit(&config);
  config.hcclBufferSize = 1;
  config.hcclExecTimeOut = 0;  // Only the chip and the program give up on a call.
  blank_.communicator.value_or("").copy(config.hcclCommName, COMM_NAME_MAX_LENGTH - 1);
  InitWatch watch{Deadline(meeting.seconds)};
  Hccl4pyInitOptions options{};
  options.verdict = InitWatch::verdict;
  options.argument = &watch;
  options.jobRank = static_cast<int32_t>(meeting.job_ranks.at(rank));
  options.jobRanks = meeting.job_ranks.data();
  options.jobRankCount = size;
  const TwinInits scope(options);
  const HcclResult code = [&] {
    const WithoutGil released;
    // The engine's device only tells apart ranks that are threads of one process.
    the_engine.aclInit(nullptr);
    the_engine.aclrtSetDevice(device);
    if (the_engine.aclrtCreateStream(&twin_.stream) != ACL_SUCCESS) return HCCL_E_RUNTIME;
    return meeting.root_info != nullptr ? the_engine.HcclCommInitRootInfoConfig(
                                              size, meeting.root_info, rank, &config, &twin_.comm)
                                        : the_engine.HcclCommInitClusterInfoConfig(
                                              meeting.table.c_str(), rank, &config, &twin_.comm);
  }();
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  check_engine(code);
}

void Monitor::start(HcclComm comm, int32_t device, const Meeting& meeting) {
  const auto monitor = std::make_shared<Monitor>(comm);
  monitor->meet(device, meeting);
  // From here on the twin lasts as long as the communicator, so its end means the other's end. The
  // barrier shows that every rank has come this far.
  monitor->is_on_ = false;
  {
    Registry& registry = per_process<Registry>();
    const std::lock_guard lock(registry.mutex);
    registry.monitors[comm] = monitor;
    count_.store(registry.monitors.size(), std::memory_order_relaxed);
  }
  const Hccl4pyTwin& twin = monitor->twin_;
  try {
    Hccl4pyCallDescription description{};
    description.method = kMeeting.number();
    the_engine.Hccl4pyDescribeCalls(&description);
    const HcclResult code = the_engine.HcclBarrier(twin.comm, twin.stream);
    the_engine.Hccl4pyDescribeCalls(nullptr);
    check_engine(code);
    monitor->settle(true);
    const Deadline deadline(meeting.seconds);
    for (bool is_matched = false; !is_matched; check_signals()) {
      if (deadline.has_passed())
        throw Failure{HCCL_E_TIMEOUT, "", "a first message did not arrive"};
      const WithoutGil released;
      check_engine(the_engine.Hccl4pyTwinWait(&twin, monitor->position(), kSliceMs, &is_matched));
    }
  } catch (const std::exception&) {
    the_engine.Hccl4pyTwinStop(&twin, nullptr, "the twins did not meet");
    throw;
  }
  monitor->note_finished(monitor->position());
  monitor->is_on_ = true;
}

std::shared_ptr<Monitor> Monitor::find(HcclComm comm) {
  Registry& registry = per_process<Registry>();
  const std::lock_guard lock(registry.mutex);
  const auto found = registry.monitors.find(comm);
  const bool is_on =
      found != registry.monitors.end() && found->second->is_on_.load(std::memory_order_relaxed);
  return is_on ? found->second : nullptr;
}

std::shared_ptr<Monitor> Monitor::take(HcclComm comm) {
  if (count_.load(std::memory_order_relaxed) == 0) return nullptr;
  Registry& registry = per_process<Registry>();
  const std::lock_guard lock(registry.mutex);
  const auto taken = registry.monitors.extract(comm);
  count_.store(registry.monitors.size(), std::memory_order_relaxed);
  return taken ? taken.mapped() : nullptr;
}

void Monitor::stop(HcclComm comm, const char* reason) {
  if (const auto monitor = of(comm)) monitor->stop(reason);
}

void Monitor::stop(const std::string& reason) {
  bool is_matched = false;
  const bool is_told = the_engine.Hccl4pyTwinWait(&twin_, 0, 0, &is_matched) == HCCL_E_SUSPENDING;
  if (!is_on_.exchange(false, std::memory_order_relaxed) || is_told) return;
  the_engine.Hccl4pyTwinStop(&twin_, nullptr, reason.c_str());
  std::fprintf(stderr, "hccl4py: rank %u goes on without the monitor, because %s\n",
               blank_.job_ranks[blank_.rank.value_or(0)], reason.c_str());
}

std::optional<Failure> Monitor::verdict_in(HcclResult code) {
  if (code == HCCL_SUCCESS) [[likely]]
    return std::nullopt;
  Failure told = recent_failure(code, "", the_engine);
  if (code != HCCL_E_PARA && code != HCCL_E_TIMEOUT && code != HCCL_E_REMOTE) {
    stop(told.explanation);
    return std::nullopt;
  }
  Failure verdict = blank_;
  std::tie(verdict.result, verdict.explanation, verdict.peers) =
      std::tie(told.result, told.explanation, told.peers);
  verdict.peer_pids = local_pids(twin_.comm, verdict.peers, the_engine);
  return verdict;
}

Monitor::Look Monitor::look(uint64_t call, int32_t milliseconds) {
  Look found;
  const HcclResult code = the_engine.Hccl4pyTwinWait(
      &twin_, call, static_cast<uint32_t>(milliseconds), &found.is_matched);
  found.is_matched |= code != HCCL_SUCCESS;
  found.verdict = verdict_in(code);
  return found;
}

// The twin has refused the call: for a verdict, or for an argument that the chip is to judge.
void Monitor::launch_untold(const std::function<void()>& on_chip) {
  const std::string refusal = recent_explanation(the_engine);
  if (std::optional<Failure> verdict = look(0).verdict;
      verdict && verdict->explanation == refusal) {
    has_raised_.store(true, std::memory_order_relaxed);
    throw Failure(*verdict);
  }
  on_chip();
  stop("it cannot follow a call: " + refusal);
}

bool Monitor::settle(bool is_launched) {
  uint64_t call = 0;
  const HcclResult code = the_engine.Hccl4pyTwinSettle(&twin_, is_launched, &call);
  position_.store(call, std::memory_order_relaxed);
  if (call % kMostCallsBehind == 0 && call != 0 && !look(call - kMostCallsBehind).is_matched)
      [[unlikely]]
    stop("its messages have fallen far behind the calls");
  return code == HCCL_SUCCESS;
}

void Monitor::withdraw(Failure& refusal) {
  if (settle(false)) return;
  // The launch has blocked, as one does while it waits for the links to absent peers.
  if (refusal.result != HCCL_E_PTR && refusal.result != HCCL_E_NOT_SUPPORT)
    explain(refusal, position());
  if (!look(0).verdict) stop("HCCL refused a call that the other ranks had been told of");
}

Clock::duration Monitor::comparison_time() const {
  const bool is_spent = waits_repaid_at_ - Clock::now() > kFirstWaits * kWaitShare;
  return is_spent ? kShortWait : kComparisonTime;
}

bool Monitor::is_behind_by(Clock::duration lag) const {
  return overdue_ != 0 && Clock::now() - overdue_since_ > lag;
}

// Briefly, since the chip may finish the call before the twin does.
bool Monitor::sleep_on(uint64_t call) {
  if (is_behind_by(comparison_time()) || look(call).is_matched) return false;
  const WithoutGil released;
  look(call, 1);
  return true;
}

bool Monitor::has_compared(uint64_t call) {
  stuck_since_.reset();
  if (overdue_ != 0 && look(overdue_).is_matched) {
    const Clock::time_point now = Clock::now();
    const Clock::duration waited = std::min(now - overdue_since_, comparison_time());
    if (waited > kShortWait)
      waits_repaid_at_ = std::max(waits_repaid_at_, now) + waited * kWaitShare;
    overdue_ = 0;
  }
  if (look(call).is_matched) return true;
  if (overdue_ == 0) std::tie(overdue_, overdue_since_) = std::pair(call, Clock::now());
  if (is_behind_by(kLongestLag)) stop("its messages have fallen far behind the calls");
  return is_behind_by(comparison_time());
}

void Monitor::note_finished(uint64_t call) {
  if (call <= finished_) return;
  finished_ = call;
  the_engine.Hccl4pyTwinFinish(&twin_, call);
}

std::optional<Failure> Monitor::await_comparisons() {
  const uint64_t newest = position();
  while (!has_compared(newest)) sleep_on(newest);
  return has_raised_.load(std::memory_order_relaxed) ? std::nullopt : disagreement();
}

std::optional<Failure> Monitor::disagreement() {
  std::optional<Failure> verdict = look(0).verdict;
  if (!verdict || verdict->result != HCCL_E_PARA) return std::nullopt;
  has_raised_.store(true, std::memory_order_relaxed);
  return verdict;
}

std::optional<Failure> Monitor::verdict_on(uint64_t call, bool is_awaited) {
  std::optional<Failure> verdict =
      verdict_in(the_engine.Hccl4pyTwinCheck(&twin_, call, is_awaited));
  if (!verdict) [[likely]]
    return std::nullopt;
  if (verdict->result == HCCL_E_PARA) return disagreement();
  if (call <= finished_) return std::nullopt;  // The stream is busy with other work.
  const Clock::time_point since = stuck_since_.value_or(Clock::now());
  stuck_since_ = since;
  return Clock::now() - since > kDisproofTime ? verdict : std::nullopt;
}

std::optional<Failure> Monitor::expire(uint64_t call, const std::string& setting) {
  if (auto verdict = verdict_in(the_engine.Hccl4pyTwinCheck(&twin_, call, true))) return verdict;
  // A twin that is stalled in an earlier call, which the chip has finished, would mislead.
  if (overdue_ != 0 && !look(overdue_).is_matched) return std::nullopt;
  return verdict_in(the_engine.Hccl4pyTwinExpire(&twin_, call, setting.c_str()));
}

void Monitor::explain(Failure& failure, uint64_t call) {
  std::optional<Failure> known = verdict_in(the_engine.Hccl4pyTwinCheck(&twin_, call, true));
  if (!known && !look(call).is_matched)
    known = verdict_in(the_engine.Hccl4pyTwinExpire(&twin_, call, "HCCL has ended the wait"));
  if (!known) return;
  has_raised_.store(true, std::memory_order_relaxed);
  failure.explanation = known->explanation + (failure.explanation.empty() ? "" : ". HCCL says: ") +
                        failure.explanation;
  failure.peers = known->peers;
  failure.peer_pids = known->peer_pids;
}

void Monitor::give_up(const Failure& reason) const {
  if (reason.result == HCCL_E_REMOTE && !reason.peers.empty()) {
    the_engine.Hccl4pyTwinStop(&twin_, reason.peers.data(), reason.what());
    return;
  }
  const uint32_t rank = blank_.rank.value_or(0);
  const std::string text = concat("rank ", blank_.job_ranks[rank], " gave up: ", reason.what());
  the_engine.Hccl4pyTwinStop(&twin_, &rank, text.c_str());
}

}  // namespace hccl4py
