// The entry points of twins; see communicator/twin.h.
#include <hccl4py/host.h>

#include "api/acl_streams.h"
#include "api/communicators.h"
#include "api/submission.h"

using namespace hccl4py::engine;

namespace {

struct TwinAndStream {
  explicit TwinAndStream(const Hccl4pyTwin* given)
      : communicator(communicator_at(required(given, "twin")->comm)),
        stream(HandleTable<Stream>::instance().at(given->stream)) {
    if (communicator->twin() == nullptr) fail(HCCL_E_NOT_SUPPORT, "the communicator is no twin");
  }

  // Between machines that would take system calls, which are left to a thread that is waiting.
  void advance_if_cheap() const {
    if (communicator->layout().machine_count() == 1) stream->advance();
  }

  Ref<Communicator> communicator;
  Ref<Stream> stream;
};

}  // namespace

HcclResult Hccl4pyTwinSettle(const Hccl4pyTwin* twin, bool isLaunched, uint64_t* position) {
  return hccl_call([&] {
    const std::shared_ptr<Original> original = std::exchange(unsettled_original, nullptr);
    const TwinAndStream given(twin);
    *required(position, "position") = given.stream->queued();
    if (original && !original->settle(isLaunched))
      fail(HCCL_E_AGAIN, "HCCL refused a call after the peers had been told of it");
    given.advance_if_cheap();
  });
}

HcclResult Hccl4pyTwinWait(const Hccl4pyTwin* twin, uint64_t position, uint32_t timeoutMs,
                           bool* isMatched) {
  return hccl_call([&] {
    const TwinAndStream given(twin);
    if (timeoutMs != 0) {
      given.stream->wait(position, std::chrono::milliseconds(timeoutMs));
    } else if (!given.stream->has_reached(position)) {
      given.advance_if_cheap();
    }
    *required(isMatched, "isMatched") = given.stream->has_reached(position);
    if (given.communicator->has_failed()) throw_if(given.communicator->failure());
  });
}

HcclResult Hccl4pyTwinCheck(const Hccl4pyTwin* twin, uint64_t position, bool isAwaited) {
  return hccl_call([&] {
    const TwinAndStream given(twin);
    if (isAwaited) given.stream->note_awaited(position);
    given.communicator->twin()->check_unfinished(position);
  });
}

HcclResult Hccl4pyTwinFinish(const Hccl4pyTwin* twin, uint64_t position) {
  return hccl_call([&] { TwinAndStream(twin).communicator->twin()->note_finished(position); });
}

HcclResult Hccl4pyTwinExpire(const Hccl4pyTwin* twin, uint64_t position, const char* setting) {
  return hccl_call([&] {
    const TwinAndStream given(twin);
    if (!given.stream->has_reached(position))
      given.communicator->expire(*given.stream, required(setting, "setting"));
    throw_if(given.communicator->failure());
    given.communicator->twin()->fail_unfinished(position, required(setting, "setting"));
  });
}

HcclResult Hccl4pyTwinStop(const Hccl4pyTwin* twin, const uint32_t* culprit, const char* reason) {
  return hccl_call([&] {
    required(reason, "reason");
    TwinAndStream(twin).communicator->give_up(culprit != nullptr
                                                  ? Error(HCCL_E_REMOTE, reason, {*culprit})
                                                  : Error(HCCL_E_SUSPENDING, reason));
  });
}
