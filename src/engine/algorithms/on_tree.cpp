#include "algorithms/on_tree.h"

#include <algorithm>
#include <functional>

namespace hccl4py::engine {
namespace {

// Maps a position in the tree to its block's offset, where blocks are packed in the tree's order.
using Offsets = std::function<size_t(size_t position)>;

// The steps of one rank, which are added to the opening in the order of these calls.
class TreePlanner {
 public:
  explicit TreePlanner(Plan& plan)
      : plan_(plan), topology_(plan.topology()), tree_(*topology_.tree()), own_(tree_.own()) {}

  bool is_top() const { return tree_.is_top(); }

  static Offsets equal(size_t bytes) {
    return [=](size_t position) { return position * bytes; };
  }
  Offsets only(Rank rank, size_t bytes) const {
    return [bytes, own = tree_.position_of(rank)](size_t position) {
      return position > own ? bytes : 0;
    };
  }
  template <class BlockOf>
  Offsets listed(const BlockOf& block_of) const {
    std::vector<size_t> offsets(topology_.size() + 1, 0);
    for (size_t position = 0; position < topology_.size(); ++position)
      offsets[position + 1] = offsets[position] + block_of(tree_.rank_at(position)).bytes;
    return [offsets = std::move(offsets)](size_t position) { return offsets[position]; };
  }

  std::byte* scratch(size_t bytes) { return plan_.keep(std::vector<std::byte>(bytes)).data(); }

  void copy(const std::byte* from, std::byte* to, size_t bytes) {
    plan_.add_to_opening({.bytes = bytes, .sources = plan_.self(), .input = from, .output = to});
  }

  // Returns a copy of the send buffer's blocks, packed in the tree's order.
  const std::byte* pack(const Collective& call, const Offsets& offsets) {
    std::byte* const packed = scratch(offsets(topology_.size()));
    for (size_t position = 0; position < topology_.size(); ++position) {
      const Block block = call.send_block(tree_.rank_at(position));
      copy(call.send + block.offset, packed + offsets(position), block.bytes);
    }
    return packed;
  }

  // Returns every rank's block at the top. Elsewhere it returns room for `spare_bytes`.
  std::byte* gather(const std::byte* own, const Offsets& offsets, size_t spare_bytes = 0) {
    const size_t base = is_top() ? 0 : offsets(own_.begin);
    const size_t end = offsets(is_top() ? topology_.size() : own_.end);
    std::byte* const blocks = scratch(std::max(end - base, spare_bytes));
    const auto place = [&](const Branch& branch) {
      return blocks + (offsets(branch.begin) - base);
    };
    copy(own, place(own_), offsets(own_.begin + 1) - offsets(own_.begin));
    for (const Branch& child : tree_.children())
      receive(child.leader, place(child), bytes_of(child, offsets));
    if (!is_top()) send(topology_.only(tree_.parent()), place(own_), bytes_of(own_, offsets));
    exchange(blocks, offsets);
    return blocks;
  }

  // At the top: reduces a range of every rank's block of `block_bytes`.
  void reduce(const std::byte* blocks, size_t block_bytes, Block range, std::byte* output) {
    if (!is_top() || range.bytes == 0) return;
    std::vector<const std::byte*> inputs;
    inputs.reserve(topology_.size());
    for (const Rank rank : topology_.everyone())
      inputs.push_back(blocks + tree_.position_of(rank) * block_bytes + range.offset);
    plan_.add_to_opening({.bytes = range.bytes,
                          .sources = plan_.self(),
                          .input = inputs.front(),
                          .output = output,
                          .reduces = true,
                          .gathered = plan_.keep(std::move(inputs))});
  }

  // Gives every rank what the top has at `data`.
  void spread(std::byte* data, size_t bytes) {
    // The largest branch has the furthest to go.
    const std::span<const Rank> children = leaders_of(tree_.children());
    if (!is_top()) return receive(tree_.parent(), data, bytes, children);
    if (!children.empty()) send(children, data, bytes);
  }

  // Where this rank's branch lies among packed blocks.
  Block own_range(const Offsets& offsets) const {
    return {offsets(own_.begin), bytes_of(own_, offsets)};
  }

  // Gives every rank its own block. `range` is this rank's own_range, which the top has filled.
  void scatter(std::byte* range, const Offsets& offsets, std::byte* output) {
    if (!is_top()) receive(tree_.parent(), range, bytes_of(own_, offsets));
    for (size_t i = tree_.children().size(); i-- > 0;) {
      const Branch& child = tree_.children()[i];
      send(topology_.only(child.leader), range + (offsets(child.begin) - offsets(own_.begin)),
           bytes_of(child, offsets));
    }
    copy(range, output, offsets(own_.begin + 1) - offsets(own_.begin));
  }

 private:
  static size_t bytes_of(const Branch& branch, const Offsets& offsets) {
    return offsets(branch.end) - offsets(branch.begin);
  }

  // A chunk at a time, since queues that filled in both directions would never drain.
  void exchange(std::byte* blocks, const Offsets& offsets) {
    if (tree_.other_tops().empty()) return;
    const std::span<const Rank> tops = leaders_of(tree_.other_tops());
    const size_t chunk_bytes = plan_.opening_chunk_bytes();
    const auto for_chunk = [&](const Branch& branch, size_t done, const auto& action) {
      const size_t bytes = bytes_of(branch, offsets);
      if (done != 0 && done >= bytes) return false;
      action(blocks + offsets(branch.begin) + done, std::min(chunk_bytes, bytes - done));
      return true;
    };
    bool has_more = true;
    for (size_t done = 0; has_more; done += chunk_bytes) {
      has_more = for_chunk(own_, done, [&](std::byte* at, size_t bytes) { send(tops, at, bytes); });
      for (const Branch& top : tree_.other_tops()) {
        has_more |= for_chunk(top, done,
                              [&](std::byte* at, size_t bytes) { receive(top.leader, at, bytes); });
      }
    }
  }

  std::span<const Rank> leaders_of(std::span<const Branch> branches) {
    if (branches.empty()) return {};
    std::vector<Rank> leaders;
    for (size_t i = branches.size(); i-- > 0;) leaders.push_back(branches[i].leader);
    return plan_.keep(std::move(leaders));
  }

  void send(std::span<const Rank> targets, const std::byte* data, size_t bytes) {
    plan_.add_to_opening(
        {.bytes = bytes, .sources = plan_.self(), .input = data, .targets = targets});
  }
  void receive(Rank source, std::byte* data, size_t bytes, std::span<const Rank> targets = {}) {
    plan_.add_to_opening(
        {.bytes = bytes, .sources = topology_.only(source), .targets = targets, .output = data});
  }

  Plan& plan_;
  const Topology& topology_;
  const Tree& tree_;
  const Branch& own_;
};

// Reduces all the ranks' vectors, and gives each rank its own block of the result.
void reduce_blocks(TreePlanner& planner, const std::byte* vector, size_t bytes,
                   const Offsets& offsets, std::byte* output) {
  const std::byte* const vectors = planner.gather(vector, TreePlanner::equal(bytes));
  const Block range = planner.own_range(offsets);
  std::byte* const results = planner.scratch(range.bytes);
  planner.reduce(vectors, bytes, range, results);
  planner.scatter(results, offsets, output);
}

}  // namespace

void barrier_on_tree(Plan& plan) {
  TreePlanner planner(plan);
  planner.spread(planner.gather(nullptr, TreePlanner::equal(0)), 0);
}

void reduce_on_tree(Plan& plan, const Collective& call, Rank root) {
  TreePlanner planner(plan);
  const size_t bytes = call.block_bytes;
  if (root != kNoRank)
    return reduce_blocks(planner, call.send, bytes, planner.only(root, bytes), call.recv);
  planner.reduce(planner.gather(call.send, TreePlanner::equal(bytes)), bytes, {0, bytes},
                 call.recv);
  planner.spread(call.recv, bytes);
}

void reduce_scatter_on_tree(Plan& plan, const Collective& call) {
  TreePlanner planner(plan);
  const Offsets offsets = planner.listed([&](Rank owner) { return call.send_block(owner); });
  reduce_blocks(planner, planner.pack(call, offsets), offsets(plan.topology().size()), offsets,
                call.recv);
}

void all_gather_on_tree(Plan& plan, const Collective& call) {
  TreePlanner planner(plan);
  const Topology& topology = plan.topology();
  const Offsets offsets = planner.listed([&](Rank source) { return call.recv_block(source); });
  const size_t total_bytes = offsets(topology.size());
  std::byte* const blocks = planner.gather(call.send, offsets, total_bytes);
  planner.spread(blocks, total_bytes);
  for (size_t position = 0; position < topology.size(); ++position) {
    const Block block = call.recv_block(topology.tree()->rank_at(position));
    planner.copy(blocks + offsets(position), call.recv + block.offset, block.bytes);
  }
}

void broadcast_on_tree(Plan& plan, const Collective& call) {
  TreePlanner planner(plan);
  const size_t bytes = call.block_bytes;
  std::byte* const data = planner.gather(call.send, planner.only(call.root(), bytes), bytes);
  planner.spread(data, bytes);
  if (plan.topology().rank() != call.root()) planner.copy(data, call.recv, bytes);
}

void scatter_on_tree(Plan& plan, const Collective& call) {
  TreePlanner planner(plan);
  const Topology& topology = plan.topology();
  const Offsets offsets = TreePlanner::equal(call.block_bytes);
  const Block range = planner.own_range(offsets);
  std::byte* const blocks =
      planner.gather(topology.rank() == call.root() ? planner.pack(call, offsets) : nullptr,
                     planner.only(call.root(), offsets(topology.size())), range.bytes);
  planner.scatter(blocks + (planner.is_top() ? range.offset : 0), offsets, call.recv);
}

}  // namespace hccl4py::engine
