// all_reduce, reduce and reduce_scatter.
//
// A short vector goes whole to whoever needs the result. A long one is cut into a slice per rank;
// each *owner* reduces its slice, always in rank order, and passes the result on. So a rank's work
// does not grow with the number of ranks.
#include "algorithms/chain.h"
#include "algorithms/selection.h"
#include "executor/plan.h"

namespace hccl4py::engine {
namespace {

// Slices end on cache lines, which are a whole number of elements of any type.
Block slice_of(size_t bytes, size_t slices, size_t index) {
  const size_t stride = round_up((bytes + slices - 1) / slices, kCacheLine);
  const size_t offset = std::min(bytes, index * stride);
  return {offset, std::min(stride, bytes - offset)};
}

// Sends each owner its slice, and reduces this rank's into `output` and `targets`.
template <class SliceOf>
void reduce_slices(Plan& plan, const Collective& call, const SliceOf& slice_of_rank,
                   std::byte* output, std::span<const Rank> targets) {
  const Topology& topology = plan.topology();
  plan.size_chunks(topology.size());
  for (const Rank owner : topology.others()) {
    const Block slice = slice_of_rank(owner);
    plan.send(0, topology.only(owner), call.send + slice.offset, slice.bytes,
              selection::zero_copy(slice.bytes));
  }
  const Block own = slice_of_rank(topology.rank());
  plan.add({.lag = 1,
            .bytes = own.bytes,
            .sources = topology.everyone(),
            .input = call.send + own.offset,
            .targets = targets,
            .output = output,
            .reduces = true});
}

// The result goes to the root, or with kNoRank to everyone.
void reduce_vector(Plan& plan, const Collective& call, Rank root) {
  const Topology& topology = plan.topology();
  const size_t bytes = call.block_bytes;
  if (is_chained(topology, bytes)) {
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

  const auto slice = [&](Rank owner) { return slice_of(bytes, topology.size(), owner); };
  reduce_slices(plan, call, slice,
                needs_result ? call.recv + slice(topology.rank()).offset : nullptr, targets);
  if (!needs_result) return;
  for (const Rank owner : topology.others())
    plan.receive(2, owner, call.recv + slice(owner).offset, slice(owner).bytes);
}

}  // namespace

void plan_all_reduce(Plan& plan, const Collective& call) { reduce_vector(plan, call, kNoRank); }

void plan_reduce(Plan& plan, const Collective& call) { reduce_vector(plan, call, call.root()); }

void plan_reduce_scatter(Plan& plan, const Collective& call) {
  const Topology& topology = plan.topology();
  const auto slice = [&](Rank owner) { return call.send_block(owner); };
  size_t total_bytes = 0;
  for (const Rank owner : topology.everyone()) total_bytes += slice(owner).bytes;
  if (!is_chained(topology, total_bytes)) return reduce_slices(plan, call, slice, call.recv, {});
  std::vector<ChainedSlice> slices;
  for (const Rank owner : topology.everyone()) slices.push_back({slice(owner), owner, call.recv});
  plan_chain(plan, call, slices);
}

}  // namespace hccl4py::engine
