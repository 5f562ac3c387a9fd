// How a chip's launches on one device get in one another's way.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "chip/races.h"
#include "support/digest.h"

namespace hccl4py::engine::rehearsal {

// What rehearsal keeps of a queued call. `communicator` is any number that is unique to the call's
// communicator.
class QueuedCall {
 public:
  static std::shared_ptr<QueuedCall> make(int32_t device, uint64_t communicator, bool is_first,
                                          std::span<const Use> uses);

  // A communicator's first call blocks its thread while the links are made. So no later call on the
  // device can start before that first call has ended.
  bool is_held_up() const { return !first_call_.expired(); }

  // On Atlas A3 and Ascend 950 a call runs on HCCL's own streams, which an abort of the program's
  // stream does not reach. The call may use its memory until the communicator has been destroyed.
  void note_abort() const;
  static void note_destroyed(uint64_t communicator);

 private:
  uint64_t communicator_ = 0;
  std::vector<Use> uses_;
  std::weak_ptr<QueuedCall> first_call_;
};

// While it lives, another init on the device is refused. `rendezvous` tells the inits apart.
class InitTurn {
 public:
  InitTurn(int32_t device, const Digest& rendezvous);
  InitTurn(const InitTurn&) = delete;
  InitTurn& operator=(const InitTurn&) = delete;
  ~InitTurn();

 private:
  int32_t device_;
};

// HCCL caches a thread's device at its first call. Only an init, a root info or a destroy renews
// the cached device.
void renew_cached_device();
void check_cached_device(int32_t device);

}  // namespace hccl4py::engine::rehearsal
