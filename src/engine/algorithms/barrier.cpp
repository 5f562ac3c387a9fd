// barrier, and any call without data. It is only the comparison of calls.
#include "algorithms/plan.h"

namespace hccl4py::engine {

void plan_barrier(Plan& plan, const Collective& /*call*/) {
  plan.size_chunks(plan.topology().size());
  plan.add_empty_messages();
}

}  // namespace hccl4py::engine
