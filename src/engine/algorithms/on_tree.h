// Small calls in a large job, whose data travels with the comparison of calls.
//
// The ranks' data is gathered raw up the tree. The leaders at the top combine it, always in rank
// order, and the results go down again. So a rank has a few messages for each level that it leads.
#pragma once

#include "algorithms/plan.h"

namespace hccl4py::engine {

// With no data. No rank gets past it until all have made the same call.
void barrier_on_tree(Plan& plan);

// Onto `root`, or with kNoRank onto every rank.
void reduce_on_tree(Plan& plan, const Collective& call, Rank root);
void reduce_scatter_on_tree(Plan& plan, const Collective& call);
void all_gather_on_tree(Plan& plan, const Collective& call);
void broadcast_on_tree(Plan& plan, const Collective& call);
void scatter_on_tree(Plan& plan, const Collective& call);

}  // namespace hccl4py::engine
