#include "rehearsal/launches.h"

#include <map>

#include "chip/chip.h"
#include "runtime/devices.h"

namespace hccl4py::engine::rehearsal {
namespace {

struct Devices {
  std::mutex mutex;
  std::map<int32_t, std::weak_ptr<QueuedCall>> last_first_call;
  std::multimap<int32_t, Digest> inits;
};

thread_local std::optional<int32_t> cached_device;

}  // namespace

std::shared_ptr<QueuedCall> QueuedCall::make(int32_t device, uint64_t communicator, bool is_first,
                                             std::span<const Use> uses) {
  auto launch = std::make_shared<QueuedCall>();
  launch->communicator_ = communicator;
  launch->uses_.assign(uses.begin(), uses.end());
  const std::lock_guard lock(per_process<Devices>().mutex);
  std::weak_ptr<QueuedCall>& last = per_process<Devices>().last_first_call[device];
  if (const auto earlier = last.lock(); earlier && earlier->communicator_ != communicator)
    launch->first_call_ = earlier;
  if (is_first) last = launch;
  return launch;
}

void QueuedCall::note_abort() const {
  if (rehearsed_chip() != Chip::kA2)
    RaceChecker::instance().record(uses_, communicator_, RaceChecker::Holder::kAbortedCommunicator);
}

void QueuedCall::note_destroyed(uint64_t communicator) {
  if (rehearsing()) RaceChecker::instance().remove(communicator);
}

InitTurn::InitTurn(int32_t device, const Digest& rendezvous) : device_(device) {
  auto& devices = per_process<Devices>();
  const std::lock_guard lock(devices.mutex);
  const auto other = devices.inits.find(device);
  if (rehearsing() && other != devices.inits.end() && other->second != rendezvous) {
    fail(HCCL_E_UNAVAIL, "another init is under way on device ", device,
         ", and a chip allows one at a time");
  }
  devices.inits.emplace(device, rendezvous);
}

InitTurn::~InitTurn() {
  auto& devices = per_process<Devices>();
  const std::lock_guard lock(devices.mutex);
  devices.inits.erase(devices.inits.find(device_));
}

void renew_cached_device() { cached_device = current_device(); }

void check_cached_device(int32_t device) {
  if (!cached_device) cached_device = device;
  if (*cached_device != device) {
    fail(HCCL_E_PARA, "this thread has used HCCL on device ", *cached_device,
         ", and a chip would go on taking that for its device, though it is now ", device,
         "; give each device its own thread, or call HcclCommDestroy(NULL) after switching");
  }
}

}  // namespace hccl4py::engine::rehearsal
