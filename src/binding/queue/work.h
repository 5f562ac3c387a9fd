#pragma once

#include "queue/request_queue.h"

namespace hccl4py {

// Python's Work: the caller's handle on the requests of one method. They go on without it.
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
  nb::object conversion{};  // Unless null, what the result has yet to be passed through.
};

void bind_work(nb::module_& module);

}  // namespace hccl4py
