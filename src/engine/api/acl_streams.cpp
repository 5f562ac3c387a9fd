// ACL's entry points for streams and events.
#include "api/acl_streams.h"

#include <acl/acl.h>
#include <hccl4py/host.h>

#include "api/boundary.h"
#include "api/group.h"
#include "rehearsal/kernel_launch.h"
#include "rehearsal/rules.h"
#include "runtime/device_failures.h"
#include "runtime/devices.h"
#include "runtime/event.h"

using namespace hccl4py::engine;

namespace {

Ref<Stream> stream_at(aclrtStream stream) {
  if (rehearsing()) require_device();
  return stream != nullptr ? HandleTable<Stream>::instance().at(stream) : default_stream();
}

Ref<Stream> awaited_stream_at(aclrtStream stream) {
  Ref<Stream> found = stream_at(stream);
  Group::check_holds_nothing_on(*found);
  return found;
}

Ref<Event> event_at(aclrtEvent event) {
  if (rehearsing()) require_device();
  return HandleTable<Event>::instance().at(required(event, "event"));
}

void create_event(aclrtEvent* event, Event::Kind kind) {
  current_device();
  required(event, "event");
  *event = HandleTable<Event>::instance().insert(std::make_unique<Event>(kind)).handle();
}

std::atomic<uint32_t> event_wait_seconds{0};  // Any thread; relaxed.

// An expiry is routine for a caller that waits in slices, so it is no exception and has no text.
template <class Wait>
aclError wait_at_most(int32_t timeout_ms, aclError expired, const Wait& wait,
                      const char* call = __builtin_FUNCTION()) {
  bool finished = false;
  const aclError result = acl_call(
      [&] {
        if (timeout_ms == 0 || timeout_ms < -1)
          fail(ACL_ERROR_RT_PARAM_INVALID, "timeout is ", timeout_ms,
               ", but must be positive, or -1 for none");
        finished = wait(timeout_ms < 0 ? Timeout() : std::chrono::milliseconds(timeout_ms));
        if (!finished) rehearsal::note_expired_wait(call);
      },
      call);
  return result == ACL_SUCCESS && !finished ? expired : result;
}

}  // namespace

Ref<Stream> hccl4py::engine::own_stream_at(aclrtStream stream) {
  Ref<Stream> found = stream_at(stream);
  rehearsal::check_stream_device(found->device());
  return found;
}

aclError aclrtCreateStream(aclrtStream* stream) {
  return acl_call([&] {
    required(stream, "stream");
    *stream = create_stream(current_device()).handle();
  });
}

aclError aclrtCreateStreamWithConfig(aclrtStream* stream, uint32_t /*priority*/,
                                     uint32_t /*flag*/) {
  return aclrtCreateStream(stream);
}

aclError aclmdlRICaptureGetInfo(aclrtStream stream, aclmdlRICaptureStatus* status,
                                aclmdlRI* model) {
  return acl_call([&] {
    stream_at(stream);
    if (status != nullptr) *status = ACL_MODEL_RI_CAPTURE_STATUS_NONE;
    if (model != nullptr) *model = nullptr;
  });
}

aclError aclrtDestroyStream(aclrtStream stream) {
  return acl_call([&] {
    const Ref<Stream> found = own_stream_at(required(stream, "stream"));
    found->wait(found->queued(), std::nullopt);
    destroy_stream(found);
  });
}

aclError aclrtDestroyStreamForce(aclrtStream stream) {
  return acl_call([&] { destroy_stream(own_stream_at(required(stream, "stream"))); });
}

aclError aclrtCtxGetCurrentDefaultStream(aclrtStream* stream) {
  return acl_call([&] { *required(stream, "stream") = default_stream().handle(); });
}

aclError aclrtSynchronizeStream(aclrtStream stream) {
  return aclrtSynchronizeStreamWithTimeout(stream, -1);
}

aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t timeout) {
  return wait_at_most(timeout, ACL_ERROR_RT_STREAM_SYNC_TIMEOUT,
                      [&](Timeout limit) { return awaited_stream_at(stream)->synchronize(limit); });
}

aclError aclrtStreamQuery(aclrtStream stream, aclrtStreamStatus* status) {
  return acl_call([&] {
    *required(status, "status") = awaited_stream_at(stream)->query() ? ACL_STREAM_STATUS_COMPLETE
                                                                     : ACL_STREAM_STATUS_NOT_READY;
  });
}

aclError aclrtStreamAbort(aclrtStream stream) {
  return acl_call([&] { own_stream_at(stream)->abort(); });
}

aclError aclrtSetStreamFailureMode(aclrtStream stream, uint64_t mode) {
  return acl_call([&] {
    if (mode > ACL_STOP_ON_FAILURE)
      fail(ACL_ERROR_RT_PARAM_INVALID, "mode is ", mode, ", but must be 0 or 1");
    const Ref<Stream> found = own_stream_at(stream);
    found->failures().set_final(mode == ACL_STOP_ON_FAILURE);
    if (mode == ACL_STOP_ON_FAILURE) rehearsal::stop_on_failure(found->device());
  });
}

aclError aclrtCreateEvent(aclrtEvent* event) {
  return acl_call([&] { create_event(event, Event::Kind::kPlain); });
}

aclError aclrtCreateEventWithFlag(aclrtEvent* event, uint32_t flag) {
  const auto kind = (flag & ACL_EVENT_SYNC) != 0 ? Event::Kind::kLatching : Event::Kind::kPlain;
  return acl_call([&] { create_event(event, kind); });
}

aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t flag) {
  const auto kind =
      flag == ACL_EVENT_CAPTURE_STREAM_PROGRESS ? Event::Kind::kProgressOnly : Event::Kind::kPlain;
  return acl_call([&] { create_event(event, kind); });
}

aclError aclrtDestroyEvent(aclrtEvent event) {
  return acl_call([&] { event_at(event).retire(); });
}

aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream) {
  return acl_call([&] { event_at(event)->record(own_stream_at(stream)); });
}

aclError aclrtResetEvent(aclrtEvent event, aclrtStream stream) {
  return acl_call([&] { event_at(event)->reset(*own_stream_at(stream)); });
}

aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event) {
  return acl_call([&] {
    const std::chrono::seconds limit(event_wait_seconds.load(std::memory_order_relaxed));
    event_at(event)->hold_back(*own_stream_at(stream), limit != 0s ? Timeout(limit) : Timeout());
  });
}

aclError aclrtSetOpWaitTimeout(uint32_t timeout) {
  event_wait_seconds.store(timeout, std::memory_order_relaxed);
  return ACL_SUCCESS;
}

aclError aclrtQueryEventWaitStatus(aclrtEvent event, aclrtEventWaitStatus* status) {
  return acl_call([&] {
    *required(status, "status") = event_at(event)->holds_back() ? ACL_EVENT_WAIT_STATUS_NOT_READY
                                                                : ACL_EVENT_WAIT_STATUS_COMPLETE;
  });
}

aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus* status) {
  return acl_call([&] {
    *required(status, "status") = event_at(event)->query() ? ACL_EVENT_RECORDED_STATUS_COMPLETE
                                                           : ACL_EVENT_RECORDED_STATUS_NOT_READY;
  });
}

aclError aclrtSynchronizeEvent(aclrtEvent event) {
  return aclrtSynchronizeEventWithTimeout(event, -1);
}

aclError aclrtSynchronizeEventWithTimeout(aclrtEvent event, int32_t timeout) {
  return wait_at_most(timeout, ACL_ERROR_RT_EVENT_SYNC_TIMEOUT,
                      [&](Timeout limit) { return event_at(event)->synchronize(limit); });
}

aclError aclrtEventElapsedTime(float* ms, aclrtEvent start, aclrtEvent end) {
  return acl_call([&] {
    *required(ms, "ms") =
        std::chrono::duration<float, std::milli>(event_at(end)->since(*event_at(start))).count();
  });
}

aclError Hccl4pyStreamGetMoves(aclrtStream stream, uint64_t* moves) {
  return acl_call([&] { *required(moves, "moves") = stream_at(stream)->moves(); });
}

aclError Hccl4pyEventNotify(aclrtEvent event, void (*callback)()) {
  return acl_call([&] { event_at(event)->notify(required(callback, "callback")); });
}

aclError Hccl4pyPollEvent(aclrtEvent event, bool isProgramThread, bool* isComplete) {
  return acl_call([&] {
    const Ref<Event> found = event_at(event);
    const bool is_programs = isProgramThread && found->kind() != Event::Kind::kProgressOnly;
    *required(isComplete, "isComplete") = is_programs ? found->query() : found->query_for_library();
  });
}

aclError Hccl4pyBeginKernel(aclrtStream stream, const char* name, Hccl4pyKernelOperand* operands,
                            uint32_t count, int32_t timeoutMs) {
  bool has_begun = false;
  const aclError result = acl_call([&] {
    const Ref<Stream> found = HandleTable<Stream>::instance().at(required(stream, "stream"));
    has_begun =
        rehearsal::begin_kernel(*found, required(name, "name"), {operands, count},
                                timeoutMs < 0 ? Timeout() : std::chrono::milliseconds(timeoutMs));
  });
  return result == ACL_SUCCESS && !has_begun ? ACL_ERROR_RT_STREAM_SYNC_TIMEOUT : result;
}
