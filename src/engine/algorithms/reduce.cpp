// reduce. A short vector goes whole to whoever needs the result. A long one is reduced by slices,
// and each owner passes its result on.
#include "algorithms/chain.h"
#include "algorithms/machine_trees.h"
#include "algorithms/on_tree.h"
#include "algorithms/slices.h"

namespace hccl4py::engine {

void reduce_vector(Plan& plan, const Collective& call, Rank root) {
  const Topology& topology = plan.topology();
  const size_t bytes = call.block_bytes;
  if (selection::fits_tree(topology, bytes * topology.size()))
    return reduce_on_tree(plan, call, root);
  if (selection::reduces_on_machine_trees(topology, call.is_order_free(), root == kNoRank))
    return reduce_on_machine_trees(plan, call, root);
  if (is_chained(topology)) {
    std::vector<ChainedSlice> slices;
    for (size_t rail = 0; rail < chain_rails(topology); ++rail) {
      const Block slice = slice_of(bytes, chain_rails(topology), rail);
      slices.push_back({slice, root, call.recv == nullptr ? nullptr : call.recv + slice.offset});
    }
    return plan_chain(plan, call, slices);
  }

  const bool needs_result = root == kNoRank || root == topology.rank();
  std::span<const Rank> targets;
  if (root != topology.rank()) targets = root == kNoRank ? topology.others() : topology.only(root);

  if (selection::reduces_whole(topology, bytes, is_half(call.type())) ||
      (root != kNoRank && topology.size() == 2)) {
    plan.size_chunks(1);
    const ZeroCopy zero_copy =
        call.send == call.recv ? ZeroCopy::kNever : selection::zero_copy(bytes);
    if (!targets.empty()) plan.send(0, targets, call.send, bytes, zero_copy);
    if (needs_result) {
      plan.add({.lag = plan.network_delay(),
                .bytes = bytes,
                .sources = topology.everyone(),
                .input = call.send,
                .output = call.recv,
                .reduces = true});
    }
    if (root != kNoRank) plan.add_empty_messages();
    return;
  }

  // A root takes in the whole result, which is all that its network link can carry.
  const Rank spared = topology.machine_count() > 1 ? root : kNoRank;
  const size_t candidates = topology.size() - (spared != kNoRank ? 1 : 0);
  const size_t owners = std::min(selection::slice_owners(topology, bytes), candidates);
  const size_t stride = candidates / owners;
  const auto slice = [&](Rank rank) {
    const size_t place = rank - (rank > spared ? 1 : 0);
    return slice_of(bytes, owners, rank != spared && place % stride == 0 ? place / stride : owners);
  };
  reduce_slices(plan, call, slice,
                needs_result ? call.recv + slice(topology.rank()).offset : nullptr, targets,
                spared != kNoRank ? selection::pipeline_chunk_bytes(bytes / owners, 2) : SIZE_MAX);
  if (!needs_result) return;
  for (const Rank owner : topology.others()) {
    if (!is_skipped(topology, slice(owner)))
      plan.receive(plan.network_delay() + plan.delay_to(owner), owner,
                   call.recv + slice(owner).offset, slice(owner).bytes);
  }
}

void plan_reduce(Plan& plan, const Collective& call) { reduce_vector(plan, call, call.root()); }

}  // namespace hccl4py::engine
