// Large calls on many machines, at the speed of one link and in a logarithmic number of hops.
//
// The machines other than the root's form two binary trees, and each tree carries half of the data.
// A machine has children in only one of the trees, so it sends no more than it receives. In each
// tree, one rank of a machine is its *relay*.
#pragma once

#include "algorithms/plan.h"

namespace hccl4py::engine {

void broadcast_on_machine_trees(Plan& plan, const Collective& call);
// Onto `root`, or with kNoRank onto every rank. The call must be order-free.
void reduce_on_machine_trees(Plan& plan, const Collective& call, Rank root);

}  // namespace hccl4py::engine
