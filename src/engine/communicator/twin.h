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

  explicit Original(std::vector<Rank> its_peers) : peers(std::move(its_peers)) {}

  // For whoever drives the twin's call.
  State state();
  // For the launching thread. Returns false if it is too late to withdraw a refused call.
  bool settle(bool is_launched);

  const std::vector<Rank> peers;  // Of a transfer or a batch. A collective needs every rank.

 private:
  const Instant began_ = coarse_now();
  std::atomic<State> state_{State::kLaunching};  // Those two threads; relaxed.
};

// What a twin has that other communicators lack.
class Twin {
 public:
  explicit Twin(Communicator& communicator) : communicator_(communicator) {}

  // Throws if the call cannot succeed on the chip either.
  void admit(const Signature& call, const Original& original);
  // For a call that the chip has not finished. Throws if a rank that the call needs has failed or
  // ended.
  void check_unfinished(uint64_t position);
  // The chip has finished the call, so this rank's end is no reason why a peer's chip has not.
  void note_finished(uint64_t position);
  // Fails with TIMEOUT, for a matched call that the chip has not finished.
  [[noreturn]] void fail_unfinished(uint64_t position, const std::string& setting);
  // The twin's own part of the call is over. Needs the communicator's lock.
  void note_over(uint64_t position, const Signature& call, std::shared_ptr<const Original> original,
                 bool is_matched) {
    past_[position % past_.size()] = {position, call, std::move(original), is_matched};
  }

  // Whether a twin's failure says something of the job, and not only of the twin.
  static bool is_verdict(const Error& error) {
    return error.result() == HCCL_E_PARA || error.result() == HCCL_E_TIMEOUT ||
           error.result() == HCCL_E_REMOTE;
  }

 private:
  struct Past {
    uint64_t position = 0;  // On the twin's stream.
    Signature call;
    std::shared_ptr<const Original> original;
    bool is_matched = false;

    // Collectives in callbacks, and transfers, are numbered apart.
    bool is_matched_collective() const {
      return is_matched && original->peers.empty() && call.origin == 0;
    }
  };

  // Renews ended_, if that is due. Returns whether there is any bad news.
  bool look_at_peers();
  const Past* find(uint64_t position) const;

  Communicator& communicator_;
  std::atomic<Instant> next_look_{};        // Any thread; relaxed.
  std::atomic<bool> has_any_ended_{false};  // Written under the communicator's lock; relaxed.

  // Guarded by the communicator's lock.
  std::vector<Rank> ended_;
  std::array<Past, 64> past_;
};

}  // namespace hccl4py::engine
