#pragma once

#include "comm/communicator.h"

namespace hccl4py {

// Python's Work: the caller's handle on the requests of one method. They go on without it.
struct Work {
  Communicator& owner() const { return nb::cast<Communicator&>(communicator); }
  nb::object wait(Timeout limit = {});

  nb::object communicator;
  nb::object result;
  LaneId lane;  // Of its first call.
  std::vector<RequestPtr> requests{};
  StallClock clock{};
  nb::object future{};  // Once asked for.
};

void bind_work(nb::module_& module);

}  // namespace hccl4py
