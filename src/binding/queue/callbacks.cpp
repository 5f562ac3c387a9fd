#include "queue/callbacks.h"

#include <algorithm>
#include <csignal>
#include <set>
#include <unordered_map>

#include "queue/completion_thread.h"

namespace hccl4py {

// A callback may block, so each line that is running has a thread.
class Callbacks::Threads {
 public:
  static Threads& instance() { return per_process<Threads>(); }

  // False if no thread can start. Whoever waits for the callback tries again.
  bool run_soon(std::function<void()> job) {
    try {
      for (; idle_ <= jobs_.size(); ++idle_)
        start_python_thread("hccl4py-callback", [this] { serve(); });
    } catch (const Failure&) {
      return false;
    }
    jobs_.push_back(std::move(job));
    more_.raise();
    return true;
  }

  void stop() {
    is_stopping_ = true;
    for (more_.raise(); idle_ != 0;) CompletionThread::instance().await_change(kSliceMs);
    is_stopping_ = false;
  }

  std::unordered_map<Callbacks*, nb::object> owners;  // Of the unfinished callbacks.
  size_t running = 0;                                 // The lines being run.
  uint64_t added = 0;
  uint64_t ended = 0;

 private:
  void serve() {
    sigset_t none;  // A program that a callback starts would inherit the mask.
    sigemptyset(&none);
    pthread_sigmask(SIG_SETMASK, &none, nullptr);
    for (bool lingers = true; !jobs_.empty() || (lingers && !is_stopping_);) {
      lingers = !jobs_.empty() || more_.wait(more_.count(), kLinger);
      if (jobs_.empty()) continue;
      std::function<void()> job = std::move(jobs_.front());
      jobs_.pop_front();
      --idle_;
      std::exchange(job, nullptr)();
      ++idle_;
    }
    --idle_;
    CompletionThread::instance().announce_change();
  }

  std::deque<std::function<void()>> jobs_;
  size_t idle_ = 0;
  bool is_stopping_ = false;
  Signal more_;
};

size_t Callbacks::running_count() { return Threads::instance().running; }
uint64_t Callbacks::ended_count() { return Threads::instance().ended; }
void Callbacks::stop_threads() { Threads::instance().stop(); }

bool Callbacks::Entry::is_due() const {
  return std::ranges::all_of(requests, &Request::is_finished) &&
         (!backend().has_one_order || owner->is_turn_of(this));
}

void Callbacks::add(nb::object function, CallId& call, Requests requests, bool may_run_here) {
  Threads& threads = Threads::instance();
  if (!is_collective_lane(call.lane) && call.transfer_ordinal == 0)
    call.transfer_ordinal = ++transfers_with_callbacks_;
  LaneId id = call.lane;
  Position position{call.number, 0};
  if (backend().has_one_order) {
    id = LaneId::kCollectives;
    ++threads.added;
    position = {current_ != nullptr ? current_->position.first : threads.added, threads.added};
  } else if (id == LaneId::kCallbackCollectives && current_ != nullptr && current_->owner == this) {
    id = current_->line;
    position = {current_->position.first, call.number};
  }
  threads.owners.try_emplace(this, nb::borrow(comm_.object));
  Line& line = lines_[id];
  const auto entry = line.entries.emplace(
      position,
      Entry{std::move(function), call, {requests.begin(), requests.end()}, this, id, position});
  if (line.is_running || entry != line.entries.begin() || !entry->second.is_due()) return;
  if (!may_run_here) return start_due();
  line.is_running = true;
  ++threads.running;
  run_line(id, 1);
}

void Callbacks::start_due() {
  for (auto& [id, line] : lines_) {
    if (line.is_running || !line.entries.begin()->second.is_due()) continue;
    const auto job = [this, id = id, owner = nb::borrow(comm_.object)] {
      try {
        run_line(id, SIZE_MAX);
      } catch (nb::python_error& error) {
        error.discard_as_unraisable(owner);
      }
    };
    if (!Threads::instance().run_soon(job)) return;
    line.is_running = true;
    ++Threads::instance().running;
  }
}

// The line has been marked as running.
void Callbacks::run_line(LaneId id, size_t most) {
  Threads& threads = Threads::instance();
  Line& line = lines_.at(id);
  std::exception_ptr thrown;
  for (; most != 0 && !thrown && !line.entries.empty() && line.entries.begin()->second.is_due();
       --most) {
    const auto entry = line.entries.begin();
    const Entry* const outer = std::exchange(current_, &entry->second);
    ++entered_;
    try {
      call_or_park(nb::object(std::move(entry->second.function)));
    } catch (const nb::python_error&) {
      thrown = std::current_exception();
    }
    --entered_;
    current_ = outer;
    line.entries.erase(entry);
    ++threads.ended;
    CompletionThread::instance().announce_change();
  }
  line.is_running = false;
  --threads.running;
  if (line.entries.empty()) lines_.erase(id);
  if (lines_.empty()) threads.owners.erase(this);
  for (const auto& [callbacks, owner] : threads.owners) callbacks->start_due();
  if (thrown) std::rethrow_exception(thrown);
}

bool Callbacks::is_turn_of(const Entry* callback) const {
  for (const auto& [other, owner] : Threads::instance().owners) {
    if (other->comm_.device != comm_.device) continue;
    for (const auto& [position, entry] : other->lines_.at(LaneId::kCollectives).entries) {
      if (callback != nullptr && position >= callback->position) break;
      // A receive may stand for as long as the job, so its callback holds up no other communicator.
      if (other == this || is_collective_lane(entry.call.lane)) return false;
    }
  }
  return true;
}

void Callbacks::check_may_use(const CommState& target) {
  if (backend().has_one_order && &current_->owner->comm_ != &target &&
      !is_collective_lane(current_->call.lane)) {
    throw target.own_failure(
        HCCL_E_NOT_SUPPORT,
        "on a chip, the callback of a send or receive cannot make a collective on another "
        "communicator, since that would race with the program's own");
  }
}

uint32_t Callbacks::origin_on(const CommState& target) {
  if (backend().has_one_order) return 0;
  const CommState& source = current_->owner->comm_;
  const CallId& call = current_->call;
  // Identifies the communicator of the callback's call. In a grid of ranks, the members of a column
  // each come from a different row. All that they share is how far apart they made the row and the
  // column: -1, if the row came just before.
  uint64_t place = 0;
  if (&source != &target) {
    const std::set<uint32_t> members(source.job_ranks.begin(), source.job_ranks.end());
    const bool has_all = std::ranges::all_of(target.job_ranks,
                                             [&](uint32_t rank) { return members.contains(rank); });
    place = has_all ? std::hash<std::string>()(source.name)
                    : static_cast<uint32_t>(source.ordinal - target.ordinal);
  }
  const bool is_collective = is_collective_lane(call.lane);
  const uint64_t kind = is_collective ? static_cast<uint64_t>(call.lane) : 2;
  // Calls that are near one another never share an origin, even in the engine's few bits.
  constexpr uint64_t kSpread = 1237;
  const uint64_t sum = (is_collective ? call.number : call.transfer_ordinal) +
                       kSpread * (3 * (place % INT32_MAX) + kind);
  return static_cast<uint32_t>(sum % INT32_MAX) + 1;
}

}  // namespace hccl4py
