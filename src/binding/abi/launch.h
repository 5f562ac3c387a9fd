// The one way in which an operator reaches the library. It does not need the GIL.
#pragma once

#include "abi/chip_trace.h"
#include "abi/group.h"
#include "abi/monitor.h"

namespace hccl4py {

// The function's last two parameters are the communicator and the stream.
template <class Prototype, class... Arguments>
void launch(const Function<Prototype>& function, HcclComm comm, aclrtStream stream,
            Arguments... arguments) {
  const auto run = [&] { check(function, function(arguments..., comm, stream), comm); };
  if (!the_library.is_chip) return run();
  follow_device();
  const TracedLaunch traced(function.name, comm, bytes_in(arguments...));
  if (const auto monitor = Monitor::of(comm))
    return monitor->launch(function, stream, run, arguments...);
  run();
}

}  // namespace hccl4py
