// barrier, and any call without data. Each rank hears from every other.
#include "executor/plan.h"

namespace hccl4py::engine {

void plan_barrier(Plan& plan, const Collective& /*call*/) {
  plan.size_chunks(1);
  plan.add_empty_messages();
}

}  // namespace hccl4py::engine
