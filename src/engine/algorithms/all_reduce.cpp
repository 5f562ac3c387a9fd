// all_reduce is a reduce whose result goes to every rank: one exchange for a short vector, and a
// reduce-scatter pipelined with an all-gather for a long one.
#include "algorithms/slices.h"

namespace hccl4py::engine {

void plan_all_reduce(Plan& plan, const Collective& call) { reduce_vector(plan, call, kNoRank); }

}  // namespace hccl4py::engine
