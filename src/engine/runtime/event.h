#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "runtime/stream.h"

namespace hccl4py::engine {

// One recording of an event.
struct Mark;

class Event {
 public:
  static constexpr HandleKind kHandleKind = HandleKind::kEvent;
  static constexpr const char* kNoun = "event";

  // A stream that waits for a latching event also waits until it has been recorded since its last
  // reset, so the wait may be queued before the record.
  explicit Event(bool latching) : latching_(latching) {}

  void record(const Ref<Stream>& stream);
  // The stream fails if it has to wait for longer than `limit`.
  void hold_back(Stream& stream, Timeout limit);
  bool holds_back() const { return state_->waits.load(std::memory_order_acquire) != 0; }
  void reset(Stream& stream);

  // An event that was never recorded is complete.
  bool query();
  // As in Hccl4pyQueryEventForLibrary.
  bool query_for_library();
  // False if the time ran out. Throws the failure of the work that the event follows.
  bool synchronize(Timeout timeout);

  // Calls `callback` once the latest recording is complete: now, or later from any thread.
  void notify(void (*callback)());

  Duration since(Event& start);

 private:
  // Shared with queued tasks, which may outlive the event.
  struct State {
    std::atomic<size_t> waits{0};  // Queued ones. Any thread; release/acquire.
    std::mutex mutex;              // Guards the rest.
    std::shared_ptr<Mark> latest;
    std::shared_ptr<Mark> latched;  // The last record to have run, until a reset runs.
    bool is_reset = true;  // As the calls were made: no record has followed the last reset.
    std::vector<uint64_t>
        early_waiters;  // In rehearsal, the streams that wait for the next record.
  };
  class RecordTask;
  class WaitTask;
  class ResetTask;

  std::shared_ptr<Mark> latest();

  const bool latching_;
  const std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace hccl4py::engine
