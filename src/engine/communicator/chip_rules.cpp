#include "communicator/chip_rules.h"

#include "chip/chip.h"
#include "runtime/devices.h"

namespace hccl4py::engine::rehearsal {

void check_config(const HcclCommConfig& config) {
  if (rehearsed_chip() == Chip::kA3)
    check_field("hcclDeterministic", config.hcclDeterministic, config.hcclDeterministic <= 1,
                "0 or 1 on Atlas A3");
  if (rehearsed_chip() != Chip::k950) return;
  const uint32_t traffic_class = config.hcclRdmaTrafficClass;
  check_field("hcclRdmaTrafficClass", traffic_class, traffic_class <= 255 && traffic_class % 4 == 0,
              "a multiple of 4 below 256");
  check_field("hcclRdmaServiceLevel", config.hcclRdmaServiceLevel, config.hcclRdmaServiceLevel <= 7,
              "at most 7");
  check_field("hcclQos", config.hcclQos, config.hcclQos <= 7, "at most 7");
}

// A chip keeps its communicators in a table per device, by name.
void check_device_has_room(const Identity& wanted) {
  if (!rehearsing() || wanted.is_twin) return;
  HandleTable<Communicator>::instance().for_each([&](const Ref<Communicator>& communicator) {
    const Identity& other = communicator->identity();
    if (other.device != wanted.device) return;
    if (other.origin == Origin::kRankTable && wanted.origin == Origin::kRankTable &&
        rehearsed_chip() != Chip::k950) {
      fail(HCCL_E_UNAVAIL, "device ", wanted.device,
           " has a communicator from a rank table already, and ", chip_profile().product,
           " allows one at a time; destroy it, or use a root info");
    }
    if (other.config.name == wanted.config.name) {
      fail(HCCL_E_PARA, "device ", wanted.device, " has a communicator named ",
           in_quotes(other.config.name), " already; on a chip, names (hcclCommName) must differ");
    }
  });
}

void check_divisible(const Identity& parent) {
  if (rehearsing() && parent.origin == Origin::kParent) {
    fail(rehearsed_chip() == Chip::k950 ? HCCL_E_INTERNAL : HCCL_E_NOT_SUPPORT,
         "a chip cannot divide a sub-communicator again; divide its parent, or use "
         "Communicator.split");
  }
}

void check_destroy(const Identity& communicator) {
  if (rehearsed_chip() == Chip::k950 && communicator.device != require_device()) {
    fail(HCCL_E_PARA, "the communicator is on device ", communicator.device,
         ", and Ascend 950 finds it only while that device is set");
  }
}

void check_placement(Operator kind, const Communicator& communicator, int32_t stream_device) {
  if (!rehearsing()) return;
  const int32_t device = require_device();
  if (communicator.identity().device != device || stream_device != device) {
    fail(HCCL_E_PARA, "the communicator is on device ", communicator.identity().device,
         ", the stream on device ", stream_device, " and this thread on device ", device,
         "; a chip needs all three to agree");
  }
  if (kind != Operator::kAllGatherV && kind != Operator::kReduceScatterV) return;
  const Topology& layout = communicator.layout();
  if (rehearsed_chip() == Chip::kA3 && layout.machine_count() > 1) {
    fail(HCCL_E_NOT_SUPPORT, "on Atlas A3, ", name_of(kind), " works within one server only");
  }
  for (size_t machine = 0; rehearsed_chip() == Chip::kA2 && machine < layout.machine_count();
       ++machine) {
    if (layout.ranks_on(machine).size() != layout.ranks_here().size()) {
      fail(HCCL_E_NOT_SUPPORT, "on Atlas A2, ", name_of(kind),
           " needs the same number of ranks on every server");
    }
  }
}

}  // namespace hccl4py::engine::rehearsal
