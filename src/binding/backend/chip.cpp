// Huawei's library, and the engine in rehearsal.
#include <array>

#include "abi/waiting.h"
#include "backend/backend.h"
#include "fork.h"
#include "hooks.h"

namespace hccl4py {
namespace {

class ChipBackend final : public Backend {
 public:
  constexpr ChipBackend()
      : Backend({
            .has_one_order = true,
            // Only a synchronise of a whole stream reports a failure, so a lane's requests take
            // turns with several streams.
            .streams_per_lane = 16,
            .reaches_host_memory = false,
            .converts_reductions = false,
            .moves_float8 = false,  // Only some chips and releases do.
            .gathers_uneven_in_place = false,
            // On Atlas A2 and A3, HcclBarrier ignores HCCL_EXEC_TIMEOUT.
            .has_bounded_barrier = false,
            .writes_output_off_root = true,
            .aborts_cleanly = false,  // A late peer can complete a call until HcclCommDestroy.
            .can_shrink = false,
        }) {}

  // torch_npu's own collectives may still be in its task queue, and must reach HCCL first.
  // torch_npu caches the thread's device, so the thread must already have the device that it will
  // keep.
  void before_call(aclrtContext context, int32_t device) const override {
    {
      const ContextScope stays_if_there_was_none(context);
    }
    hooks.drain_torch_npu(device);
  }

  // A launch may block, and HCCL wants the calls of all communicators on a device one at a time.
  std::unique_lock<std::mutex> lock_launches(int32_t device) const override {
    auto& mutexes = per_process<std::array<std::mutex, 64>>();
    std::unique_lock lock(mutexes[static_cast<size_t>(device) % mutexes.size()], std::try_to_lock);
    if (!lock) {
      const WithoutGil released;
      lock.lock();
    }
    return lock;
  }

  PinnedMemory allocate_pinned(size_t bytes) const override {
    void* address = nullptr;
    call(the_library.aclrtMallocHost, &address, bytes);
    return PinnedMemory(address);
  }

  bool notify(aclrtEvent /*event*/, void (* /*callback*/)()) const override { return false; }

  // On Atlas A2 only the stream's synchronise reports a failure, unless torch_npu has set the
  // device to stop on failure. A stream that the queue owns has no later call on it.
  bool confirm_end(aclrtStream stream, StreamOwner owner) const override {
    return owner == StreamOwner::kCaller || WaitTarget{stream}.wait_slice(0) ||
           owner == StreamOwner::kTorch;
  }

  std::optional<Failure> failure_of_call(HcclComm comm, bool /*is_stream_shared*/,
                                         const std::optional<Failure>& of_stream,
                                         const std::optional<Failure>& first) const override {
    if (first || of_stream) return first ? first : of_stream;
    return comm != nullptr ? failure_of(comm) : std::nullopt;
  }
};

constinit const ChipBackend the_chip;

}  // namespace

constinit const Backend& chip_backend = the_chip;

}  // namespace hccl4py
