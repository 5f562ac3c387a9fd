#pragma once

#include "queue/request_queue.h"

namespace hccl4py {

// Python's Work: the caller's handle on the requests of one method. The requests go on even if the
// Work is dropped.
struct Work {
  nb::object wait(Timeout limit = {});

  RequestQueue& queue;
  nb::object communicator;  // Which owns the queue.
  nb::object result;
  CallId id{};
  std::vector<RequestPtr> requests{};
  StallClock clock{};
  nb::object future{};  // A weak reference, since the future refers to the Work.
  bool is_watched = false;
  nb::object conversion{};  // Unless null, a function that has yet to be applied to the result.
};

void bind_work(nb::module_& module);

}  // namespace hccl4py
