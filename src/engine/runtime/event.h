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

  enum class Kind : uint8_t {
    kPlain,
    // A stream that waits for this kind also waits until the event has been recorded since its last
    // reset, so the wait may be queued before the record.
    kLatching,
    kProgressOnly,  // Made with ACL_EVENT_CAPTURE_STREAM_PROGRESS alone.
  };

  explicit Event(Kind kind) : kind_(kind) {}
  Kind kind() const { return kind_; }

  void record(const Ref<Stream>& stream);
  // The stream fails if it has to wait for longer than `limit`.
  void hold_back(Stream& stream, Timeout limit);
  bool holds_back() const { return state_->waits.load(std::memory_order_acquire) != 0; }
  void reset(Stream& stream);

  // An event that was never recorded is complete.
  bool query();
  // As in Hccl4pyPollEvent.
  bool query_for_library();
  // False if the time ran out. Throws the failure of the work that the event follows.
  bool synchronize(Timeout timeout);

  // Calls `callback` once the latest recording is complete: now, or later from any thread.
  void notify(void (*callback)());

  Duration since(Event& start);

 private:
  // Shared with queued tasks, which may outlive the event.
  struct State {
    std::atomic<size_t> waits{0};  // Queued waits. Any thread; release/acquire.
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

  const Kind kind_;
  const std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace hccl4py::engine
