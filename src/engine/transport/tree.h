// The tree along which the ranks of a large job compare their calls, and along which small calls
// carry their data. It depends on the placement alone, since ranks that disagree must still meet.
//
// The ranks are numbered by machine, and within it by rank. A *branch* is a run of those
// *positions*, led by its first. So a machine is one branch, and only its first rank uses the
// network. The tree has no single root: the leaders of the *top* branches all exchange with one
// another, which saves a hop.
#pragma once

#include <span>
#include <vector>

#include "transport/link.h"

namespace hccl4py::engine {

struct Branch {
  Rank leader;
  size_t begin;
  size_t end;
};

class Tree {
 public:
  // `machines` lists each machine's ranks.
  Tree(std::span<const std::vector<Rank>> machines, Rank self);

  Rank rank_at(size_t position) const { return order_[position]; }
  size_t position_of(Rank rank) const { return positions_[rank]; }

  // The largest branch that this rank leads.
  const Branch& own() const { return own_; }
  bool is_top() const { return parent_ == kNoRank; }
  Rank parent() const { return parent_; }
  // The smallest first.
  std::span<const Branch> children() const { return children_; }
  // The other top branches; none unless this rank leads one.
  std::span<const Branch> other_tops() const { return other_tops_; }
  // The parent, and the leaders of the children and of the other top branches.
  std::span<const Rank> neighbours() const { return neighbours_; }

 private:
  std::vector<Branch> split(const Branch& whole, bool is_top) const;

  std::vector<Rank> order_;
  std::vector<Rank> positions_;
  std::vector<size_t> machine_starts_;  // With the number of ranks at the end.
  Branch own_{};
  Rank parent_ = kNoRank;
  std::vector<Branch> children_;
  std::vector<Branch> other_tops_;
  std::vector<Rank> neighbours_;
};

}  // namespace hccl4py::engine
