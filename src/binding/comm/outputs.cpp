#include "comm/outputs.h"

#include <numeric>

#include "hooks.h"

namespace hccl4py {
namespace {

using Shape = std::vector<size_t>;

const Method kAllGatherLengths("all_gather_v", "no counts", 0);
constinit Name shape_name("shape"), dtype_name("dtype");

// The shape has at least one axis. Raises TypeError for a kind of array that cannot be made.
Shape shape_of(const Array& x) {
  const nb::object lengths =
      x.kind == Array::Kind::kNumpy ? x.object.attr(*shape_name) : hooks.shape_of(x.object);
  Shape shape;
  for (const nb::handle length : nb::borrow<nb::tuple>(lengths))
    shape.push_back(nb::cast<size_t>(length));
  if (shape.empty()) shape.push_back(1);
  return shape;
}

nb::object allocate(Communicator& self, const Array& x, std::span<const size_t> shape) {
  const nb::object lengths = steal_or_raise(PyTuple_New(std::ssize(shape)));
  for (size_t axis = 0; axis < shape.size(); ++axis)
    PyTuple_SET_ITEM(lengths.ptr(), axis, nb::int_(shape[axis]).release().ptr());
  if (x.kind != Array::Kind::kNumpy) return hooks.allocate(self.object, x.object, lengths);
  static constinit PyObject* empty = nullptr;
  if (empty == nullptr) empty = immortal(nb::module_::import_("numpy").attr("empty")).ptr();
  return nb::handle(empty)(lengths, x.object.attr(*dtype_name));
}

// What each rank tells the others.
struct Lengths {
  static constexpr size_t kNoOutput = SIZE_MAX;

  std::span<const size_t> row() const {
    return std::span(shape).first(std::clamp<size_t>(axes, 1, shape.size())).subspan(1);
  }

  size_t count;
  size_t output_count;
  size_t axes = 1;
  std::array<size_t, 13> shape{count};  // Flat if the array has more axes than fit.
};

// The shape is flat if the ranks' rows differ. Empty blocks are ignored, since a rank with nothing
// to give may not know the shape of a row.
Shape joined_shape(std::vector<Lengths> blocks, size_t total) {
  if (total != 0) std::erase_if(blocks, [](const Lengths& block) { return block.count == 0; });
  const std::span<const size_t> row = blocks.front().row();
  Shape shape{0};
  shape.insert(shape.end(), row.begin(), row.end());
  for (const Lengths& block : blocks) {
    if (!std::ranges::equal(block.row(), row)) return {total};
    shape[0] += block.shape[0];
  }
  return shape;
}

}  // namespace

nb::object allocate_like(Communicator& self, const Array& x, size_t times, size_t parts) {
  Shape shape = shape_of(x);
  if (shape[0] % parts != 0) shape = {x.count};
  shape[0] = shape[0] / parts * times;
  return allocate(self, x, shape);
}

nb::object allocate_blocks(Communicator& self, const Array& x, std::span<const uint64_t> counts) {
  Shape shape = shape_of(x);
  const size_t row = std::reduce(shape.begin() + 1, shape.end(), size_t{1}, std::multiplies());
  const size_t total = total_of("counts", counts.data(), counts.size(), 1);
  if (row == 0 || std::ranges::any_of(counts, [&](uint64_t count) { return count % row != 0; }))
    return allocate(self, x, {&total, 1});
  shape[0] = total / row;
  return allocate(self, x, shape);
}

nb::list exchange_lengths(Communicator& self, const Mode& mode, Pair& pair) {
  const Array& x = pair.x().array;
  const bool has_output = static_cast<bool>(pair.out().array);
  Lengths own{x.count, has_output ? pair.out().array.count : Lengths::kNoOutput};
  // The other ranks may need the shape, even if this rank does not.
  const bool has_axes = x.kind == Array::Kind::kNumpy ||
                        (has_attribute(x.object, "shape") && !PyMemoryView_Check(x.object.ptr()));
  if (!has_output) shape_of(x);  // If the output cannot be made, nothing should be sent.
  if (const nb::tuple shape = has_axes ? nb::tuple(x.object.attr(*shape_name)) : nb::tuple();
      !shape.empty() && shape.size() <= own.shape.size()) {
    own.axes = shape.size();
    for (size_t axis = 0; axis < own.axes; ++axis) own.shape[axis] = nb::cast<size_t>(shape[axis]);
  }
  const std::vector<Lengths> blocks = all_gather_values(self, mode, kAllGatherLengths, own);
  nb::list counts;
  size_t total = 0;
  for (const Lengths& block : blocks) {
    counts.append(block.count);
    total += block.count;
  }
  // Every rank raises, so that no rank is left a call ahead.
  for (size_t rank = 0; rank < blocks.size(); ++rank) {
    if (const size_t count = blocks[rank].output_count;
        count != Lengths::kNoOutput && count != total)
      raise(PyExc_ValueError, "out has ", count, " elements on rank ", rank,
            ", but the ranks give ", total);
  }
  if (!has_output)
    pair.out() = output(allocate(self, x, has_axes ? joined_shape(blocks, total) : Shape{total}));
  return counts;
}

}  // namespace hccl4py
