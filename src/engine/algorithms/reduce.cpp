// reduce. A short vector goes whole to whoever needs the result. A long one is reduced by slices,
// and each owner passes its result on.
#include "algorithms/chain.h"
#include "algorithms/on_tree.h"
#include "algorithms/slices.h"

namespace hccl4py::engine {

void reduce_vector(Plan& plan, const Collective& call, Rank root) {
  const Topology& topology = plan.topology();
  const size_t bytes = call.block_bytes;
  if (selection::fits_tree(topology, bytes * topology.size()))
    return reduce_on_tree(plan, call, root);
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
      plan.add({.lag = 1,
                .bytes = bytes,
                .sources = topology.everyone(),
                .input = call.send,
                .output = call.recv,
                .reduces = true});
    }
    if (root != kNoRank) plan.add_empty_messages();
    return;
  }

  const size_t owners = selection::slice_owners(topology, bytes);
  const size_t stride = topology.size() / owners;
  const auto slice = [&](Rank rank) {
    return slice_of(bytes, owners, rank % stride == 0 ? rank / stride : owners);
  };
  reduce_slices(plan, call, slice,
                needs_result ? call.recv + slice(topology.rank()).offset : nullptr, targets);
  if (!needs_result) return;
  for (const Rank owner : topology.others()) {
    if (!is_skipped(topology, slice(owner)))
      plan.receive(2, owner, call.recv + slice(owner).offset, slice(owner).bytes);
  }
}

void plan_reduce(Plan& plan, const Collective& call) { reduce_vector(plan, call, call.root()); }

}  // namespace hccl4py::engine
