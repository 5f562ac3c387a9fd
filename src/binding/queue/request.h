// A request is one call, from when it is made until it has ended. It owns all that the call needs.
// The GIL guards it.
#pragma once

#include <functional>
#include <memory>

#include "arrays/hold.h"
#include "backend/backend.h"
#include "queue/staging.h"

namespace hccl4py {

struct Lane;
struct Request;
using RequestPtr = std::shared_ptr<Request>;
using Requests = std::span<const RequestPtr>;

// Makes the C call. The function owns its count arrays, and may run without the GIL.
using Launch = std::function<void(const Operand* operands, HcclComm comm, aclrtStream stream)>;

// Adds the operands that depend on the results of the lane's earlier calls. It needs the GIL.
using Preparation = std::function<void(std::vector<Operand>& operands)>;

// What a Launch of several C calls throws if the library refuses one after the first.
struct PartialRefusal : Failure {
  explicit PartialRefusal(const Failure& refusal) : Failure(refusal) {}
};

struct MemoryUse {
  Region region;
  bool is_written;
};

// An earlier request that uses the same memory, where at least one of the two requests writes.
struct Prerequisite {
  RequestPtr request;
  // The host has work to do between the two, so an event cannot order them.
  bool must_finish;
};

struct Request : std::enable_shared_from_this<Request> {
  // In the states that end in -ing, one thread has the request and may be without the GIL.
  enum class State : uint8_t {
    kDeferred,  // Behind a prerequisite that must finish, or a deferred request in its lane.
    kLaunching,
    kLaunched,    // On its stream, with an event behind it.
    kDelivering,  // Its results are being put in place.
    kAborting,
    kReleasing,  // Out of its lane, and letting go of its arrays.
    kDone,
    kFailed,  // The communicator has the cause.
  };

  void add_uses(Operands touched) {
    for (const Operand& operand : touched)
      operand.for_each_region(
          [&](Region region) { uses.push_back({std::move(region), operand.is_written}); });
  }

  bool is_outstanding() const { return state < State::kReleasing; }
  bool has_failed() const { return state == State::kFailed; }
  // Others queue work on its stream too, and none of that work depends on a buffer of this request.
  bool shares_stream() const { return stream_owner != StreamOwner::kQueue && buffers.empty(); }
  bool is_finished() const { return state >= State::kDone; }

  State state = State::kDeferred;
  uint64_t number = 0;         // Among its communicator's requests, in the order made.
  std::shared_ptr<Lane> lane;  // While it is outstanding.
  std::vector<MemoryUse> uses;
  std::vector<Prerequisite> prerequisites;

  Preparation prepare;  // Unless empty, it comes just before the launch.
  Launch launch;
  std::vector<Operand> operands;
  std::vector<MemoryHold> holds;
  std::vector<StagingLease> buffers;
  // Called once the results are in place. The memory that it writes is in `uses`.
  nb::object epilogue;
  bool has_host_work = false;  // Before its launch or after its event: copies, or the epilogue.
  bool is_refused = false;     // So it has no results.
  bool is_queued_in_part = false;
  bool is_receive = false;
  bool is_from_callback = false;

  aclrtStream stream = nullptr;
  StreamOwner stream_owner = StreamOwner::kQueue;
  SharedEvent event;
  uint64_t twin_position = 0;             // See Monitor::position.
  std::optional<Failure> stream_failure;  // What a wait for the event has reported.

  // A future or a deferred call depends on the request's end, and no thread may be waiting for it.
  bool is_urgent = false;
  std::vector<uint64_t> watches;
};

// A queued call's operand whose memory cannot be held is marked for staging.
std::vector<MemoryHold> hold_memory(Operands operands, HeldFor call, bool holds_tensors);

}  // namespace hccl4py
