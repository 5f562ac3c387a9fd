#include "comm/rules.h"

#include <algorithm>
#include <array>

namespace hccl4py {
namespace {

// The first four are in the order of HcclReduceOp.
constexpr std::array kOperations{"sum", "prod", "max", "min", "avg"};
constexpr size_t kAverage = 4;

size_t operation_index(nb::handle op) {
  if (nb::isinstance<nb::str>(op)) {
    const auto* const found =
        std::ranges::find(kOperations, std::string_view(nb::borrow<nb::str>(op).c_str()));
    if (found != kOperations.end()) return static_cast<size_t>(found - kOperations.begin());
  } else if (PyLong_Check(op.ptr()) && op >= nb::int_(0) && op < nb::int_(kAverage)) {
    return nb::cast<size_t>(op);
  }
  raise(PyExc_ValueError, "op is ", nb::repr(op).c_str(),
        ", but must be 'sum', 'prod', 'max', 'min', 'avg' or an HcclReduceOp");
}

}  // namespace

nb::handle default_operation() {
  static const nb::handle sum = PyUnicode_InternFromString("sum");
  return sum;
}

const char* operation_name(nb::handle op) { return kOperations[operation_index(op)]; }

void Reducing::choose(nb::handle operation, const Operand& x, Operand& target, uint32_t divisor) {
  const size_t index = operation_index(operation);
  const bool is_average = index == kAverage;
  op = is_average ? HCCL_REDUCE_SUM : static_cast<HcclReduceOp>(index);
  const Element& element = *x.array.element;
  const auto refuse = [&](const char* fix) {
    raise(PyExc_TypeError, "x is ", element.name, ", which op='", kOperations[index],
          "' cannot reduce; ", fix);
  };
  switch (element.kind) {
    case Element::kInteger:
      if (is_average) refuse("sum and divide, or convert it to a float type");
      break;
    case Element::kFloat:
      break;
    case Element::kComplex:
      if (op != HCCL_REDUCE_SUM) refuse("complex numbers take 'sum' and 'avg' only");
      break;
    case Element::kBool:
      if (op == HCCL_REDUCE_SUM)
        refuse("use 'max' for any and 'min' for all, or convert it to int32 to count");
      if (op == HCCL_REDUCE_PROD) op = HCCL_REDUCE_MIN;
      break;
    case Element::kOpaque:
      refuse("this type can only be moved, so convert it to a plain number type");
  }
  if (is_average) target.divisor = divisor;
}

void check_all_apart(std::span<const Operand> operands) {
  std::vector<const Operand*> sorted;
  for (const Operand& operand : operands) {
    if (operand.array.bytes() != 0) sorted.push_back(&operand);
  }
  std::ranges::sort(sorted, {}, [](const Operand* operand) { return operand->array.data; });
  const std::byte* used_end = nullptr;
  const std::byte* written_end = nullptr;
  for (const Operand* operand : sorted) {
    const std::byte* const begin = operand->array.data;
    if (std::less()(begin, operand->is_written ? used_end : written_end)) {
      raise(PyExc_ValueError,
            "an array in recvs overlaps another array of the batch; give it memory of its own");
    }
    used_end = std::max(used_end, begin + operand->array.bytes(), std::less());
    if (operand->is_written) written_end = used_end;
  }
}

void check_total(const Operand& operand, const char* name, const uint64_t* counts, size_t length,
                 size_t stride) {
  uint64_t total = 0;
  for (size_t i = 0; i < length; ++i) {
    if (__builtin_add_overflow(total, counts[i * stride], &total))
      raise(PyExc_OverflowError, "the sum of ", name, " is too large");
  }
  if (total != operand.array.count) {
    raise(PyExc_ValueError, operand.array.name, " has ", operand.array.count,
          " elements, but the sum of ", name, " is ", total,
          "; counts are in elements, not rows or bytes");
  }
}

Blocks::Blocks(Operand& whole, Argument counts, Argument displs, size_t ranks, size_t units)
    : name_(counts.name),
      units_(units),
      counts_(counts.object, counts.name, ranks),
      displs_(ranks) {
  if (displs.object.is_none()) {
    check_total(whole, counts.name, counts_.data(), ranks, 1);
    for (size_t rank = 1; rank < ranks; ++rank)
      displs_[rank] = displs_[rank - 1] + counts_[rank - 1];
  } else {
    place(whole, displs, ranks);
  }
  for (size_t rank = 0; rank < ranks; ++rank) {
    counts_[rank] *= units;
    displs_[rank] *= units;
  }
}

void Blocks::place(Operand& whole, Argument displs, size_t ranks) {
  const Counts given(displs.object, displs.name, ranks);
  const Array& array = whole.array;
  std::vector<ByteRange> ranges;
  for (size_t rank = 0; rank < ranks; ++rank) {
    if (counts_[rank] == 0) continue;
    displs_[rank] = given[rank];
    if (given[rank] > array.count || counts_[rank] > array.count - given[rank]) {
      raise(PyExc_ValueError, array.name, " has ", array.count, " elements, but ", name_, "[", rank,
            "] = ", counts_[rank], " at ", displs.name, "[", rank, "] = ", given[rank],
            " runs past its end");
    }
    ranges.push_back({given[rank] * array.element->bytes, counts_[rank] * array.element->bytes});
  }
  std::ranges::sort(ranges, {}, &ByteRange::offset);
  if (whole.is_written && std::ranges::adjacent_find(ranges, [](ByteRange a, ByteRange b) {
                            return a.offset + a.bytes > b.offset;
                          }) != ranges.end()) {
    raise(PyExc_ValueError, displs.name,
          " makes two blocks of out overlap; give each rank's block its own place");
  }
  whole.parts = std::move(ranges);
}

void Blocks::check_own(const Operand& own, uint32_t rank) const {
  if (own.array.count * units_ != counts_[rank]) {
    raise(PyExc_ValueError, own.array.name, " has ", own.array.count, " elements, but ", name_, "[",
          rank, "], this rank's entry, is ", counts_[rank] / units_);
  }
}

}  // namespace hccl4py
