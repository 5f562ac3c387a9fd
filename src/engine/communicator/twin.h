// A *twin* is a communicator that stands beside one of a real HCCL. It is told each call that the
// chip is given, its *original*, and compares and waits as any communicator does, but with no data.
#pragma once

#include <array>
#include <atomic>
#include <memory>

#include "algorithms/call.h"
#include "diagnostics/journal.h"

namespace hccl4py::engine {

class Communicator;

// A twin hears of a call before the chip does, since a launch may block. The peers must not hear of
// a call that the chip then refuses, so the twin holds it back until the launch is over or is slow.
class Original {
 public:
  enum class State : uint8_t { kLaunching, kBlocked, kLaunched, kRefused };

  // For whoever drives the twin's call.
  State state();
  // For the launching thread. Returns false if it is too late to withdraw a refused call.
  bool settle(bool is_launched);

 private:
  const Instant began_ = coarse_now();
  std::atomic<State> state_{State::kLaunching};  // Those two threads; relaxed.
};

// What a twin has that other communicators lack.
class Twin {
 public:
  explicit Twin(Communicator& communicator) : communicator_(communicator) {}

  // Throws if the call cannot succeed on the chip either. Returns false if the twin has failed for
  // a reason that need not stop this call.
  bool admit(const Signature& call);
  // Throws if a rank that a matched call needs has ended without closing its communicator.
  void check_matched(uint64_t position);
  // Fails with TIMEOUT, for a matched call that the chip has not finished.
  [[noreturn]] void fail_unfinished(uint64_t position, const std::string& setting);
  // Needs the communicator's lock.
  void note_matched(uint64_t position, const Signature& call) {
    matched_[position % matched_.size()] = {position, call};
  }

  // Whether a twin's failure says something of the job, and not only of the twin.
  static bool is_verdict(const Error& error) {
    return error.result() == HCCL_E_PARA || error.result() == HCCL_E_TIMEOUT ||
           error.result() == HCCL_E_REMOTE;
  }

 private:
  // Renews ended_, if that is due. Returns whether there is any bad news.
  bool look_at_peers();
  const Signature* find_matched(uint64_t position) const;

  Communicator& communicator_;
  std::atomic<Instant> next_look_{};        // Any thread; relaxed.
  std::atomic<bool> has_any_ended_{false};  // Written under the communicator's lock; relaxed.

  // Guarded by the communicator's lock.
  std::vector<Rank> ended_;
  struct Matched {
    uint64_t position = 0;  // On the twin's stream.
    Signature call;
  };
  std::array<Matched, 64> matched_;
};

}  // namespace hccl4py::engine
