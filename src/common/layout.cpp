#include "layout.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <string_view>

namespace hccl4py {
namespace {

constexpr size_t kTile = 64;
constexpr size_t kLargestTiledRun = 8;

size_t magnitude(const Layout::Axis& axis) { return static_cast<size_t>(std::abs(axis.stride)); }
size_t reach(const Layout::Axis& axis) { return (axis.length - 1) * magnitude(axis); }

// Copies one axis of runs, between their places and `packed`, in which they are `step` apart.
template <bool Packs, class Bytes>
void copy_line(std::byte* data, Layout::Axis axis, std::byte* packed, size_t step, Bytes bytes) {
  for (size_t i = 0; i < axis.length; ++i, data += axis.stride, packed += step)
    std::memcpy(Packs ? packed : data, Packs ? data : packed, bytes);
}

// Copies two axes, of which the `last` has the larger stride, as in a transpose. Each tile passes
// through a buffer, so that both sides are read or written whole cache lines at a time.
template <bool Packs, class Bytes>
void copy_plane(std::byte* data, Layout::Axis fine, Layout::Axis last, std::byte* packed,
                size_t fine_step, Bytes bytes) {
  std::array<std::byte, kTile * kTile * kLargestTiledRun> tile;
  const size_t row_bytes = kTile * bytes;
  for (size_t i = 0; i < fine.length; i += kTile) {
    for (size_t k = 0; k < last.length; k += kTile) {
      const size_t rows = std::min(kTile, fine.length - i);
      const size_t columns = std::min(kTile, last.length - k);
      std::byte* const corner =
          data + static_cast<ptrdiff_t>(i) * fine.stride + static_cast<ptrdiff_t>(k) * last.stride;
      const auto copy_rows = [&] {
        copy_line<!Packs>(packed + i * fine_step + k * bytes,
                          {rows, static_cast<ptrdiff_t>(fine_step)}, tile.data(), row_bytes,
                          columns * bytes);
      };
      if (!Packs) copy_rows();
      // The processor cannot foresee the next tile, which lies in many pages.
      for (size_t line = 0; line < kTile && k + 2 * kTile <= last.length; ++line) {
        for (size_t at = 0; at < row_bytes; at += 64) {
          __builtin_prefetch(corner + static_cast<ptrdiff_t>(kTile + line) * last.stride + at);
          if (line < rows)
            __builtin_prefetch(packed + (i + line) * fine_step + (k + kTile) * bytes + at);
        }
      }
      for (size_t column = 0; column < columns; ++column)
        copy_line<Packs>(corner + static_cast<ptrdiff_t>(column) * last.stride, {rows, fine.stride},
                         tile.data() + column * bytes, row_bytes, bytes);
      if (Packs) copy_rows();
    }
  }
}

}  // namespace

std::shared_ptr<const Layout> Layout::of(std::span<const Axis> axes, size_t element_bytes) {
  Layout layout;
  layout.run_bytes_ = element_bytes;
  if (element_bytes == 0 || std::ranges::count(axes, 0U, &Axis::length) != 0) return nullptr;
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    if (axis->length == 1) continue;
    if (layout.axes_.empty() && axis->stride == static_cast<ptrdiff_t>(layout.run_bytes_)) {
      layout.run_bytes_ *= axis->length;
    } else {
      layout.axes_.insert(layout.axes_.begin(), *axis);
    }
  }
  if (layout.axes_.empty()) return nullptr;
  layout.end_ = static_cast<ptrdiff_t>(layout.run_bytes_);
  for (const Axis& axis : layout.axes_)
    (axis.stride < 0 ? layout.begin_ : layout.end_) +=
        static_cast<ptrdiff_t>(axis.length - 1) * axis.stride;
  return std::make_shared<const Layout>(std::move(layout));
}

size_t Layout::runs() const {
  size_t count = 1;
  for (const Axis& axis : axes_) count *= axis.length;
  return count;
}

template <class Visitor>
void Layout::for_each_run(const Visitor& visit, size_t axis, ptrdiff_t offset) const {
  const auto [length, stride] = axes_[axis];
  if (axis + 1 == axes_.size()) {
    for (size_t i = 0; i < length; ++i, offset += stride) visit(offset);
  } else {
    for (size_t i = 0; i < length; ++i, offset += stride) for_each_run(visit, axis + 1, offset);
  }
}

// Whether each axis steps over all the finer ones, as in any slice or transpose.
bool Layout::is_nested() const {
  std::vector<Axis> axes = axes_;
  std::ranges::sort(axes, {}, magnitude);
  size_t extent = run_bytes_;
  for (const Axis& axis : axes) {
    if (magnitude(axis) < extent) return false;
    extent += reach(axis);
  }
  return true;
}

bool Layout::has_gaps() const {
  return runs() * run_bytes_ != static_cast<size_t>(end_ - begin_) || !is_nested();
}

uint32_t Layout::digest() const {
  std::vector<Axis> axes = axes_;
  axes.push_back({run_bytes_, 0});
  return static_cast<uint32_t>(std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(axes.data()), axes.size() * sizeof(Axis)}));
}

bool Layout::overlaps_itself() const {
  if (is_nested()) return false;
  if (runs() * run_bytes_ > static_cast<size_t>(end_ - begin_)) return true;
  std::vector<ptrdiff_t> offsets;
  for_each_run([&](ptrdiff_t offset) { offsets.push_back(offset); });
  std::ranges::sort(offsets);
  return std::ranges::adjacent_find(offsets, [&](ptrdiff_t a, ptrdiff_t b) {
           return static_cast<size_t>(b - a) < run_bytes_;
         }) != offsets.end();
}

template <bool Packs>
void Layout::copy(std::byte* data, std::byte* packed) const {
  const size_t last = axes_.size() - 1;
  const size_t finest =
      run_bytes_ > kLargestTiledRun
          ? last
          : static_cast<size_t>(std::ranges::min_element(axes_, {}, magnitude) - axes_.begin());
  std::vector<size_t> steps(axes_.size(), run_bytes_);  // Each axis's stride when packed.
  for (size_t axis = last; axis-- > 0;) steps[axis] = steps[axis + 1] * axes_[axis + 1].length;
  const auto walk = [&](const auto& self, auto bytes, size_t axis, std::byte* from,
                        std::byte* to) -> void {
    if (axis == last && finest == last)
      return copy_line<Packs>(from, axes_[last], to, bytes, bytes);
    if (axis == last)
      return copy_plane<Packs>(from, axes_[finest], axes_[last], to, steps[finest], bytes);
    const size_t length = axis == finest ? 1 : axes_[axis].length;
    for (size_t i = 0; i < length; ++i, from += axes_[axis].stride, to += steps[axis])
      self(self, bytes, axis + 1, from, to);
  };
  // A length that the compiler knows makes each copy one load and one store.
  const auto copy_runs = [&](auto bytes) { walk(walk, bytes, 0, data, packed); };
  switch (run_bytes_) {
    case 1:
      return copy_runs(std::integral_constant<size_t, 1>());
    case 2:
      return copy_runs(std::integral_constant<size_t, 2>());
    case 4:
      return copy_runs(std::integral_constant<size_t, 4>());
    case 8:
      return copy_runs(std::integral_constant<size_t, 8>());
    default:
      return copy_runs(run_bytes_);
  }
}

void Layout::pack(std::byte* packed, const std::byte* data) const {
  copy<true>(const_cast<std::byte*>(data), packed);
}

void Layout::unpack(std::byte* data, const std::byte* packed) const {
  copy<false>(data, const_cast<std::byte*>(packed));
}

Region Region::of(const std::byte* data, size_t bytes,
                  const std::shared_ptr<const Layout>& layout) {
  if (!layout) return {data, data + bytes};
  return {data + layout->begin(), data + layout->end(), layout->has_gaps() ? layout : nullptr};
}

bool Region::operator==(const Region& other) const {
  return begin == other.begin && end == other.end &&
         (layout && other.layout ? *layout == *other.layout : layout == other.layout);
}

// The axes whose strides are multiples of the modulus add nothing.
size_t Region::extent_modulo(size_t modulus) const {
  auto bytes = static_cast<size_t>(end - begin);
  if (!layout) return bytes;
  for (const Layout::Axis& axis : layout->axes_)
    bytes -= magnitude(axis) % modulus == 0 ? reach(axis) : 0;
  return bytes;
}

size_t Region::sparsest_stride() const {
  size_t sparsest = 1;
  if (!layout) return sparsest;
  const auto room = [&](size_t stride) { return stride / extent_modulo(stride); };
  for (const Layout::Axis& axis : layout->axes_) {
    if (axis.stride != 0 && room(magnitude(axis)) > room(sparsest)) sparsest = magnitude(axis);
  }
  return sparsest;
}

bool Region::is_apart_modulo(const Region& other, size_t modulus) const {
  const auto phase = [&](const Region& region) {
    return reinterpret_cast<uintptr_t>(region.begin) % modulus;
  };
  const size_t distance = (phase(other) + modulus - phase(*this)) % modulus;
  return extent_modulo(modulus) <= distance && distance + other.extent_modulo(modulus) <= modulus;
}

std::vector<std::pair<const std::byte*, const std::byte*>> Region::sorted_runs() const {
  if (!layout) return {{begin, end}};
  // An axis that stays in place, as in a broadcast, adds no memory.
  Layout distinct = *layout;
  for (Layout::Axis& axis : distinct.axes_) axis.length = axis.stride == 0 ? 1 : axis.length;
  std::vector<std::pair<const std::byte*, const std::byte*>> runs;
  const std::byte* const data = begin - layout->begin();
  distinct.for_each_run([&](ptrdiff_t offset) {
    runs.emplace_back(data + offset, data + offset + layout->run_bytes_);
  });
  std::ranges::sort(runs);
  return runs;
}

bool Region::overlaps(const Region& other) const {
  if (begin == end || other.begin == other.end || !std::less()(begin, other.end) ||
      !std::less()(other.begin, end))
    return false;
  if ((!layout && !other.layout) || begin == other.begin) return true;
  // Slices of one array mostly part along one of its axes, which shows without a look at each run.
  size_t common = 0;
  for (const Layout* each : {layout.get(), other.layout.get()}) {
    if (each == nullptr) continue;
    for (const Layout::Axis& axis : each->axes_) {
      if (axis.stride != 0 && is_apart_modulo(other, magnitude(axis))) return false;
      common = std::gcd(common, magnitude(axis));
    }
  }
  if (common != 0 && is_apart_modulo(other, common)) return false;
  const auto ours = sorted_runs();
  const auto theirs = other.sorted_runs();
  for (auto a = ours.begin(), b = theirs.begin(); a != ours.end() && b != theirs.end();) {
    if (a->first < b->second && b->first < a->second) return true;
    ++(a->second <= b->first ? a : b);
  }
  return false;
}

}  // namespace hccl4py
