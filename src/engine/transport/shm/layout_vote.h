// Whether all the ranks of a machine lay out the array of their next collective alike.
//
// A rank whose array is in C order takes no part, and simply begins the collective. So the vote is
// one word, which any voter may close. Each voter gets the same answer, however late it comes.
#pragma once

#include <atomic>
#include <cstdint>

namespace hccl4py::engine {

// In shared memory. Every voter writes it, by compare-and-swap; sequentially consistent.
class LayoutVote {
 public:
  enum class Verdict : uint8_t { kOpen, kAlike, kUnlike };

  // `call` is the collective's number. No rank can vote on a later collective before this
  // collective has ended.
  void cast(uint32_t call, uint32_t layout, uint32_t ranks) {
    change([&](State state) -> State {
      if (state.call != (call & kCallMask) || state.votes == ranks)
        return {layout, call & kCallMask, 1, 0};
      if (state.layout != layout) state.is_closed = 1;
      if (state.is_closed == 0) ++state.votes;
      return state;
    });
  }

  // With `closes`, a vote that lacks a rank ends as kUnlike.
  Verdict count(uint32_t ranks, bool closes) {
    if (closes) {
      change([&](State state) {
        state.is_closed = state.votes != ranks ? 1 : 0;
        return state;
      });
    }
    const State state = state_.load();
    if (state.votes == ranks) return Verdict::kAlike;
    return state.is_closed != 0 ? Verdict::kUnlike : Verdict::kOpen;
  }

 private:
  static constexpr uint32_t kCallMask = (1U << 20) - 1;

  // With less alignment, Clang calls libatomic, whose locks are private to a process.
  struct alignas(8) State {
    uint32_t layout;
    uint32_t call : 20;
    uint32_t votes : 11;
    uint32_t is_closed : 1;
  };

  template <class Change>
  void change(const Change& next) {
    for (State seen = state_.load(); !state_.compare_exchange_weak(seen, next(seen));) {
    }
  }

  std::atomic<State> state_;
  static_assert(std::atomic<State>::is_always_lock_free);
};

}  // namespace hccl4py::engine
