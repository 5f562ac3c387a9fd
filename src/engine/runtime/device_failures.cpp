#include "runtime/device_failures.h"

#include <map>

#include "chip/chip.h"
#include "runtime/devices.h"
#include "support/settings.h"

namespace hccl4py::engine::rehearsal {
namespace {

struct Stops {
  std::mutex mutex;
  // The devices that stop on a failure, and the failure, if any, that has stopped each.
  std::map<int32_t, std::optional<Error>> devices;
};

std::optional<Error> cause_of_stop(int32_t device) {
  if (!rehearsing()) return std::nullopt;
  auto& stops = per_process<Stops>();
  const std::lock_guard lock(stops.mutex);
  const auto found = stops.devices.find(device);
  return found != stops.devices.end() ? found->second : std::nullopt;
}

}  // namespace

void stop_on_failure(int32_t device) {
  if (!rehearsing()) return;
  const std::lock_guard lock(per_process<Stops>().mutex);
  per_process<Stops>().devices.try_emplace(device);
}

void note_failed_task(int32_t device, const Error& error) {
  if (!rehearsing()) return;
  {
    auto& stops = per_process<Stops>();
    const std::lock_guard lock(stops.mutex);
    const auto found = stops.devices.find(device);
    if (found == stops.devices.end() || found->second) return;
    found->second.emplace(error.result(),
                          concat("device ", device,
                                 " has stopped, as a chip does after a failed task, "
                                 "and runs nothing more until it is reset. The failure was: ",
                                 error.what()));
  }
  for (const Ref<Stream>& stream : streams_of(device)) stop_with_its_device(*stream);
}

void restart_device(int32_t device) {
  const std::lock_guard lock(per_process<Stops>().mutex);
  per_process<Stops>().devices.erase(device);
}

void stop_with_its_device(Stream& stream) {
  constexpr uint64_t kNoThread = 0;
  if (const auto cause = cause_of_stop(stream.device())) {
    stream.failures().set_final(true);
    stream.failures().note(kNoThread, 0, *cause, true);
  }
}

void check_device_runs() { throw_if(cause_of_stop(bound_device())); }

bool only_streams_report_failures(int32_t device) {
  if (rehearsed_chip() != Chip::kA2) return false;
  const std::lock_guard lock(per_process<Stops>().mutex);
  return !per_process<Stops>().devices.contains(device);
}

void note_expired_wait(const char* call) {
  static std::atomic<bool> has_said{false};  // Any thread; relaxed.
  if (rehearsing() && !has_said.exchange(true, std::memory_order_relaxed)) {
    warn(concat(call,
                " has expired. Each time, a chip logs errors, and the first uses "
                "up its snapshot of a hang; poll with a query instead"));
  }
}

}  // namespace hccl4py::engine::rehearsal
