// Where the elements of an array lie, when that is not one after another in C order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace hccl4py {

class Layout {
 public:
  struct Axis {
    size_t length;
    ptrdiff_t stride;  // In bytes.
    bool operator==(const Axis&) const = default;
  };

  // Null for C order, and for an array with no elements.
  static std::shared_ptr<const Layout> of(std::span<const Axis> axes, size_t element_bytes);

  // The offsets of the first byte and past the last, from element 0.
  ptrdiff_t begin() const { return begin_; }
  ptrdiff_t end() const { return end_; }
  // Whether the array leaves gaps between begin() and end(), as a column does and a transpose does
  // not.
  bool has_gaps() const;
  bool overlaps_itself() const;
  uint32_t digest() const;

  // To and from C order.
  void pack(std::byte* packed, const std::byte* data) const;
  void unpack(std::byte* data, const std::byte* packed) const;

  bool operator==(const Layout&) const = default;

 private:
  friend struct Region;

  // Calls visit(offset) for each run, in C order.
  template <class Visitor>
  void for_each_run(const Visitor& visit, size_t axis = 0, ptrdiff_t offset = 0) const;
  template <bool Packs>
  void copy(std::byte* data, std::byte* packed) const;
  bool is_nested() const;
  size_t runs() const;

  size_t run_bytes_ = 0;    // Of a *run*: elements that lie one after another.
  std::vector<Axis> axes_;  // Over runs. None has length 1.
  ptrdiff_t begin_ = 0;
  ptrdiff_t end_ = 0;
};

// The memory of an array, or of a part of one.
struct Region {
  static Region of(const std::byte* data, size_t bytes,
                   const std::shared_ptr<const Layout>& layout);

  // Exact: two columns of one matrix do not overlap.
  bool overlaps(const Region& other) const;
  bool operator==(const Region& other) const;
  // The length of the interval that holds the region's addresses, modulo `modulus`.
  size_t extent_modulo(size_t modulus) const;
  // The stride modulo which it leaves the largest share free; 1 if it has no gaps.
  size_t sparsest_stride() const;

  const std::byte* begin;
  const std::byte* end;
  std::shared_ptr<const Layout> layout{};  // Null if it has no gaps.

 private:
  bool is_apart_modulo(const Region& other, size_t modulus) const;
  std::vector<std::pair<const std::byte*, const std::byte*>> sorted_runs() const;
};

}  // namespace hccl4py
