// The monitor gives a communicator of a real HCCL the host engine's diagnoses, by means of a twin
// on that engine (see Hccl4pyTwin). This file decides when the twin's word counts:
//   - A disagreement counts at once, since the chip may finish the call with a wrong result.
//   - A dead or failed peer counts only if the chip then leaves the call unfinished.
//   - Any fault of the twin's own only ends the monitoring.
#pragma once

#include <atomic>
#include <memory>

#include "abi/waiting.h"

namespace hccl4py {

class Monitor {
 public:
  // A root info for twins.
  static HcclRootInfo make_root_info();

  struct Meeting {
    const HcclRootInfo* root_info;  // Null if the twins meet through the rank table.
    std::string table;
    std::vector<uint32_t> job_ranks;
    double seconds;
  };
  // Throws if the twins do not meet. Needs the GIL.
  static void start(HcclComm comm, int32_t device, const Meeting& meeting);
  // Null if the communicator is not monitored.
  static std::shared_ptr<Monitor> of(HcclComm comm) {
    return count_.load(std::memory_order_relaxed) == 0 ? nullptr : find(comm);
  }
  // For a communicator that is about to be destroyed. Its twin ends with the returned pointer.
  static std::shared_ptr<Monitor> take(HcclComm comm);
  // For a use of the communicator that the twin cannot follow.
  static void stop(HcclComm comm, const char* reason);

  explicit Monitor(HcclComm comm);
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  ~Monitor();

  // Tells the twin of an operator's call, and then has `on_chip` launch it.
  template <class Prototype, class Launch, class... Arguments>
  void launch(const Function<Prototype>& function, aclrtStream stream, const Launch& on_chip,
              Arguments... arguments) {
    stream_.store(stream, std::memory_order_relaxed);
    const HcclResult code = in_engine(function)(arguments..., twin_.comm, twin_.stream);
    if (code != HCCL_SUCCESS) [[unlikely]]
      return launch_untold(on_chip);
    try {
      on_chip();
    } catch (Failure& refusal) {
      withdraw(refusal);
      throw;
    }
    settle(true);
  }

  // A call is known by its position. This is the newest's.
  uint64_t position() const { return position_.load(std::memory_order_relaxed); }
  // The chip's stream of the newest call.
  aclrtStream stream() const { return stream_.load(std::memory_order_relaxed); }

  // The rest need the GIL.
  // Sleeps while the twin has not matched the call. Returns false if there is no need to.
  bool sleep_on(uint64_t call);
  // For a call that the chip has finished: false while the twin's comparison is worth waiting for.
  bool has_compared(uint64_t call);
  void note_finished(uint64_t call);
  // Waits for the comparison of all calls, and returns a disagreement that has not been raised.
  std::optional<Failure> await_comparisons();
  std::optional<Failure> disagreement();
  // For a call that the chip has not finished: why it never will, if that is known.
  std::optional<Failure> verdict_on(uint64_t call, bool is_awaited);
  // `setting` names the limit that has passed.
  std::optional<Failure> expire(uint64_t call, const std::string& setting);
  // Adds what the twin knows to a failure of the chip's.
  void explain(Failure& failure, uint64_t call);
  // Tells the peers that this rank has dropped calls.
  void give_up(const Failure& reason) const;

 private:
  struct Look {
    bool is_matched = true;
    std::optional<Failure> verdict;
  };

  static std::shared_ptr<Monitor> find(HcclComm comm);
  void meet(int32_t device, const Meeting& meeting);
  void launch_untold(const std::function<void()>& on_chip);
  void withdraw(Failure& refusal);
  bool settle(bool is_launched);
  Look look(uint64_t call, int32_t milliseconds = 0);
  // Takes the code of a call on the twin. A failure that is no verdict ends the monitoring.
  std::optional<Failure> verdict_in(HcclResult code);
  void stop(const std::string& reason);
  Clock::duration comparison_time() const;
  bool is_behind_by(Clock::duration lag) const;

  static inline std::atomic<size_t> count_{0};  // Written under the registry's mutex; relaxed.

  Hccl4pyTwin twin_{};
  Failure blank_{HCCL_SUCCESS, "", ""};  // With the rank and the communicator filled in.
  std::atomic<bool> is_on_{true};        // Any thread; relaxed, like the next three.
  std::atomic<bool> has_raised_{false};
  std::atomic<uint64_t> position_{0};
  std::atomic<aclrtStream> stream_{nullptr};

  uint64_t finished_ = 0;  // The newest call that the chip is known to have finished.
  // The oldest call that the chip has finished before the twin, or 0.
  uint64_t overdue_ = 0;
  Clock::time_point overdue_since_;
  Clock::time_point waits_repaid_at_;  // When the waits so far will be within their share.
  // Since when a verdict has stood with no call finishing.
  std::optional<Clock::time_point> stuck_since_;
};

}  // namespace hccl4py
