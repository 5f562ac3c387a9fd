#include "transport/tree.h"

#include <algorithm>

namespace hccl4py::engine {
namespace {

constexpr size_t kRadix = 8;
// The top leaders exchange a message for each pair, which is costly on a network.
constexpr size_t kMostTopMachines = 4;

}  // namespace

Tree::Tree(std::span<const std::vector<Rank>> machines, Rank self) {
  for (const std::vector<Rank>& ranks : machines) {
    machine_starts_.push_back(order_.size());
    order_.insert(order_.end(), ranks.begin(), ranks.end());
  }
  machine_starts_.push_back(order_.size());
  positions_.resize(order_.size());
  for (Rank position = 0; position < order_.size(); ++position)
    positions_[order_[position]] = position;

  // Down from the top, always into the branch that holds this rank.
  Branch whole{kNoRank, 0, order_.size()};
  do {
    const std::vector<Branch> parts = split(whole, whole.leader == kNoRank);
    const Branch next = *std::ranges::find_if(
        parts, [&](const Branch& part) { return positions_[self] < part.end; });
    if (whole.leader == self) {
      children_.insert(children_.begin(), parts.begin() + 1, parts.end());
    } else if (next.leader == self) {
      own_ = next;
      parent_ = whole.leader;
      if (is_top()) other_tops_ = parts;
    }
    whole = next;
  } while (whole.end - whole.begin > 1);
  std::erase_if(other_tops_, [&](const Branch& top) { return top.leader == self; });

  if (!is_top()) neighbours_.push_back(parent_);
  for (const Branch& top : other_tops_) neighbours_.push_back(top.leader);
  for (const Branch& child : children_) neighbours_.push_back(child.leader);
}

// Splits a branch into even runs of machines, or a single machine into even runs of its ranks.
std::vector<Branch> Tree::split(const Branch& whole, bool is_top) const {
  const auto first = std::ranges::lower_bound(machine_starts_, whole.begin);
  const auto machines =
      static_cast<size_t>(std::ranges::lower_bound(machine_starts_, whole.end) - first);
  const bool by_machine = machines > 1;
  const size_t units = by_machine ? machines : whole.end - whole.begin;
  const size_t most = is_top && by_machine ? kMostTopMachines : kRadix;
  const size_t count =
      units <= most ? units : std::clamp<size_t>((units + kRadix - 1) / kRadix, 2, most);
  const auto start_of = [&](size_t part) {
    const size_t unit = units * part / count;
    return by_machine ? first[static_cast<ptrdiff_t>(unit)] : whole.begin + unit;
  };
  std::vector<Branch> parts;
  parts.reserve(count);
  for (size_t part = 0; part < count; ++part)
    parts.push_back({order_[start_of(part)], start_of(part), start_of(part + 1)});
  return parts;
}

}  // namespace hccl4py::engine
