// The callbacks of one communicator's futures. The GIL guards them.
//
// Callbacks wait in *lines*: one for the collectives, and one for each lane of transfers. A line
// runs its callbacks one at a time in the order of their calls, which is the same on every rank,
// and holds up no other line. A collective that a callback makes carries that callback's *origin*,
// which the ranks compare. With one order for all calls, as on a chip, there is one line, in the
// order of adding.
#pragma once

#include <map>

#include "queue/comm_state.h"
#include "queue/ordering.h"

namespace hccl4py {

class Callbacks {
 public:
  explicit Callbacks(const CommState& comm) : comm_(comm) {}

  // If `may_run_here`, runs `function` at once when its call has finished and its turn has come.
  void add(nb::object function, CallId& call, Requests requests, bool may_run_here);
  // Comes after a request has finished.
  void start_due();
  bool is_empty() const { return lines_.empty(); }
  // With one order: whether no callback could still make a call that belongs before this thread's.
  bool is_turn_of_caller() const { return is_turn_of(current_); }

  static bool is_inside_one() { return entered_ != 0 && current_ != nullptr; }
  // These two are for a collective that this thread makes on `target`, inside a callback.
  static void check_may_use(const CommState& target);
  static uint32_t origin_on(const CommState& target);
  // These two count the callbacks of the whole process.
  static size_t running_count();
  static uint64_t ended_count();
  // Returns once the idle threads have ended. The interpreter must not be finalised under them.
  static void stop_threads();

 private:
  class Threads;
  // A callback that is added by another inherits the first number of its parent's position, and so
  // precedes the callbacks of later calls.
  using Position = std::pair<uint64_t, uint64_t>;

  struct Entry {
    nb::object function;
    CallId call;
    std::vector<RequestPtr> requests;
    const Callbacks* owner;
    LaneId line;
    Position position;

    bool is_due() const;
  };

  struct Line {
    std::multimap<Position, Entry> entries;  // Until they have returned.
    bool is_running = false;
  };

  bool is_turn_of(const Entry* callback) const;  // Null stands for the program.
  void run_line(LaneId id, size_t most);

  // The callbacks being run, by any thread. While there are none, it saves a thread-local lookup.
  static inline size_t entered_ = 0;
  static inline thread_local const Entry* current_ = nullptr;

  const CommState& comm_;
  std::map<LaneId, Line> lines_;  // No line is both empty and idle.
  uint64_t transfers_with_callbacks_ = 0;
};

}  // namespace hccl4py
