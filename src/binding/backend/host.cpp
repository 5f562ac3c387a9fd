// The host engine, outside rehearsal.
#include "backend/backend.h"

namespace hccl4py {
namespace {

class HostBackend final : public Backend {
 public:
  constexpr HostBackend()
      : Backend({.has_one_order = false,
                 .streams_per_lane = 1,
                 .reaches_host_memory = true,
                 .converts_reductions = true,
                 .moves_float8 = true,
                 .gathers_uneven_in_place = true,
                 .has_bounded_barrier = true,
                 .writes_output_off_root = false,
                 .aborts_cleanly = true,
                 .can_shrink = true}) {}

  void before_call(aclrtContext /*context*/, int32_t /*device*/) const override {}
  // A launch never blocks, so the GIL keeps the order.
  std::unique_lock<std::mutex> lock_launches(int32_t /*device*/) const override { return {}; }
  PinnedMemory allocate_pinned(size_t /*bytes*/) const override { return nullptr; }

  bool notify(aclrtEvent event, void (*callback)()) const override {
    call(the_library.Hccl4pyEventNotify, event, callback);
    return true;
  }

  bool confirm_end(aclrtStream /*stream*/, StreamOwner /*owner*/) const override { return true; }

  std::optional<Failure> failure_of_call(HcclComm comm, bool is_stream_shared,
                                         const std::optional<Failure>& of_stream,
                                         const std::optional<Failure>& /*first*/) const override {
    // On a stream that others use, the failure may be of their work.
    if (of_stream && is_stream_shared && comm != nullptr && !failure_of(comm)) return std::nullopt;
    return of_stream;
  }
};

constinit const HostBackend the_host;

}  // namespace

constinit const Backend& host_backend = the_host;

}  // namespace hccl4py
