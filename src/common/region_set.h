// Regions, each with a value, found by the memory that they share with another region.
//
// The columns of a matrix interleave, so their extents say nothing. But modulo the stride of the
// rows, each column is a short interval. So a region is filed under such a modulus, by its address
// and then by its place within the modulus, and a search looks only at near neighbours in both.
#pragma once

#include <bit>
#include <map>

#include "layout.h"

namespace hccl4py {

template <class Value>
class RegionSet {
 public:
  void insert(const Region& region, Value value) {
    const Shape shape(region);
    by_shape_[shape].emplace(shape.place_of(region), std::pair(region, std::move(value)));
  }

  // As insert, but it takes the place of an entry for this very region whose value matches.
  template <class Predicate>
  void replace(const Region& region, const Value& value, const Predicate& matches) {
    const Shape shape(region);
    auto& entries = by_shape_[shape];
    const Place place = shape.place_of(region);
    auto entry = entries.lower_bound(place);
    for (; entry != entries.end() && entry->first == place; ++entry) {
      if (entry->second.first != region || !matches(entry->second.second)) continue;
      entry->second.second = value;
      return;
    }
    entries.emplace_hint(entry, place, std::pair(region, value));
  }

  // Removes the entries whose value matches, and returns how many are left.
  template <class Predicate>
  size_t erase_all_if(const Predicate& matches) {
    size_t left = 0;
    for (auto& [shape, entries] : by_shape_) {
      std::erase_if(entries, [&](const auto& entry) { return matches(entry.second.second); });
      left += entries.size();
    }
    std::erase_if(by_shape_, [](const auto& shelf) { return shelf.second.empty(); });
    return left;
  }

  // Removes the entries for this very region whose value matches.
  template <class Predicate>
  void erase_if(const Region& region, const Predicate& matches) {
    const auto shelf = by_shape_.find(Shape(region));
    if (shelf == by_shape_.end()) return;
    auto& [shape, entries] = *shelf;
    for (auto [entry, end] = entries.equal_range(shape.place_of(region)); entry != end;) {
      const auto& [stored, value] = entry->second;
      entry = stored == region && matches(value) ? entries.erase(entry) : std::next(entry);
    }
    if (entries.empty()) by_shape_.erase(shelf);
  }

  template <class Visitor>
  void for_each_overlapping(const Region& region, const Visitor& visit) const {
    for (const auto& [shape, entries] : by_shape_) {
      const size_t modulus = shape.modulus;
      // An entry that meets the region begins at one of `phases` places from `first`, cyclically.
      const size_t before = std::min(size_t{1} << shape.width_bits, modulus) - 1;
      const size_t first = (address(region.begin) % modulus + modulus - before) % modulus;
      const size_t phases = std::min(before + region.extent_modulo(modulus), modulus);
      const auto visit_between = [&, &entries = entries](Place from, Place to) {
        for (auto at = entries.lower_bound(from); at != entries.end() && at->first < to; ++at) {
          if (region.overlaps(at->second.first)) visit(at->second.second);
        }
      };
      const size_t own_block = address(region.begin) >> shape.extent_bits;
      for (auto next = entries.lower_bound({own_block - std::min<size_t>(own_block, 1), 0});
           next != entries.end() && next->first.first <= address(region.end) >> shape.extent_bits;
           next = entries.lower_bound({next->first.first + 1, 0})) {
        const size_t block = next->first.first;
        visit_between({block, first}, {block, first + phases});
        if (first + phases > modulus) visit_between({block, 0}, {block, first + phases - modulus});
      }
    }
  }

 private:
  using Place = std::pair<size_t, size_t>;  // A block of addresses, and a phase in the modulus.

  static size_t address(const std::byte* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

  // Sizes are rounded up to powers of two, so that there are few shapes.
  struct Shape {
    explicit Shape(const Region& region)
        : modulus(region.sparsest_stride()),
          extent_bits(std::bit_width(static_cast<size_t>(region.end - region.begin))),
          width_bits(std::bit_width(region.extent_modulo(modulus))) {}
    Place place_of(const Region& region) const {
      return {address(region.begin) >> extent_bits, address(region.begin) % modulus};
    }
    auto operator<=>(const Shape&) const = default;

    size_t modulus;
    size_t extent_bits;
    size_t width_bits;
  };

  std::map<Shape, std::multimap<Place, std::pair<Region, Value>>> by_shape_;
};

}  // namespace hccl4py
