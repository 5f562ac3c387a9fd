#include "algorithms/machine_trees.h"

#include "algorithms/slices.h"

namespace hccl4py::engine {
namespace {

// One of the two trees, as this rank sees it. Place 0 is the root's machine, whose only child is
// place 1. Any other place p has the children 2p and 2p + 1. The second tree takes the machines in
// reverse order, so that its inner places are the first tree's leaves.
class MachineTree {
 public:
  MachineTree(Plan& plan, Rank root, size_t index, size_t bytes)
      : plan_(plan),
        topology_(plan.topology()),
        root_(root),
        index_(index),
        half_(slice_of(bytes, 2, index)),
        place_(reorder(
            (topology_.machine_of(topology_.rank()) + machines() - topology_.machine_of(root)) %
            machines())),
        relay_(relay_at(place_)) {
    for (const size_t child : {2 * place_, 2 * place_ + 1}) {
      if (child != 0 && child < machines()) followers_.push_back(relay_at(child));
    }
    for (const Rank rank : topology_.ranks_here()) {
      if (rank != relay_) followers_.push_back(rank);
    }
  }

  static size_t height(const Topology& topology) {
    return std::bit_width(topology.machine_count() - 1);
  }

  // The root sends in round `lag`.
  void spread(size_t lag, const Collective& call) {
    const size_t relays_lag = lag + std::bit_width(place_) * plan_.network_delay();
    if (!is_relay()) {
      plan_.receive(relays_lag + 1, relay_, call.recv + half_.offset, half_.bytes);
    } else if (place_ != 0) {
      plan_.receive(relays_lag, relay_at(place_ / 2), call.recv + half_.offset, half_.bytes,
                    plan_.keep(followers_));
    } else if (!reduces(call.kind())) {
      plan_.send(relays_lag, plan_.keep(followers_), call.send + half_.offset, half_.bytes,
                 ZeroCopy::kNever);
    }
  }

  // Returns the round in which the root has the result.
  size_t reduce(const Collective& call, bool is_for_all) {
    const size_t roots_lag = 1 + height(topology_) * plan_.network_delay();
    const size_t relays_lag = roots_lag - std::bit_width(place_) * plan_.network_delay();
    const std::byte* const input = call.send + half_.offset;
    if (!is_relay()) {
      plan_.send(relays_lag - 1, topology_.only(relay_), input, half_.bytes,
                 selection::zero_copy(half_.bytes));
      return roots_lag;
    }
    std::vector<Rank> sources = followers_;
    sources.push_back(relay_);
    Step step{.lag = relays_lag,
              .bytes = half_.bytes,
              .sources = plan_.keep(std::move(sources)),
              .input = input,
              .reduces = true};
    if (place_ != 0) {
      step.targets = topology_.only(relay_at(place_ / 2));
    } else {
      step.output = call.recv + half_.offset;
      if (is_for_all) step.targets = plan_.keep(followers_);
    }
    plan_.add(step);
    return roots_lag;
  }

 private:
  size_t machines() const { return topology_.machine_count(); }
  bool is_relay() const { return relay_ == topology_.rank(); }

  // Maps a place to its machine's distance after the root's machine. The mapping is its own
  // inverse.
  size_t reorder(size_t number) const {
    return index_ == 0 || number == 0 ? number : machines() - number;
  }

  // The two trees have different relays where they can, to share the work of encrypting.
  Rank relay_at(size_t place) const {
    if (place == 0) return root_;
    const auto ranks =
        topology_.ranks_on((topology_.machine_of(root_) + reorder(place)) % machines());
    return ranks[index_ % ranks.size()];
  }

  Plan& plan_;
  const Topology& topology_;
  Rank root_;
  size_t index_;
  Block half_;
  size_t place_;
  Rank relay_;
  std::vector<Rank> followers_;  // Of the relay: its children, and its machine's other ranks.
};

std::array<MachineTree, 2> make_trees(Plan& plan, Rank root, size_t bytes, size_t passes) {
  // A machine sends each chunk twice, so each level counts as two hops.
  const size_t hops = 2 * passes * MachineTree::height(plan.topology());
  plan.size_chunks(2 * passes, false, selection::pipeline_chunk_bytes(bytes, hops));
  return {MachineTree(plan, root, 0, bytes), MachineTree(plan, root, 1, bytes)};
}

}  // namespace

void broadcast_on_machine_trees(Plan& plan, const Collective& call) {
  for (MachineTree& tree : make_trees(plan, call.root(), call.block_bytes, 1)) tree.spread(0, call);
  plan.add_empty_messages();
}

void reduce_on_machine_trees(Plan& plan, const Collective& call, Rank root) {
  const bool is_for_all = root == kNoRank;
  std::array trees = make_trees(plan, is_for_all ? 0 : root, call.block_bytes, is_for_all ? 2 : 1);
  size_t roots_lag = 0;
  for (MachineTree& tree : trees) roots_lag = tree.reduce(call, is_for_all);
  if (!is_for_all) return;
  for (MachineTree& tree : trees) tree.spread(roots_lag, call);
}

}  // namespace hccl4py::engine
