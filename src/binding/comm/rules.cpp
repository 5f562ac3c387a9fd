#include "comm/rules.h"

#include <algorithm>
#include <array>

#include "data_types.h"
#include "hooks.h"
#include "region_set.h"

namespace hccl4py {
namespace {

constexpr std::array kOperations{"sum", "prod", "max", "min", "avg", "_and", "_or", "_xor"};

}  // namespace

Operation to_operation(nb::handle op, Operation last) {
  if (!backend().converts_reductions) last = Operation::kAverage;
  if (nb::isinstance<nb::str>(op)) {
    for (uint32_t i = 0; Operation{i} <= last; ++i) {
      if (PyUnicode_CompareWithASCIIString(op.ptr(), kOperations[i]) == 0) return Operation{i};
    }
  } else if (PyLong_Check(op.ptr()) && !PyBool_Check(op.ptr())) {
    int overflow = 0;
    const auto number = static_cast<size_t>(PyLong_AsLongAndOverflow(op.ptr(), &overflow));
    if (number <= HCCL_REDUCE_MIN) return static_cast<Operation>(number);
  } else if (const nb::object name = hooks.name_reduction(op); !name.is_none()) {
    return to_operation(name);
  }
  raise(PyExc_ValueError, "op is ", text_of(nb::repr(op)),
        ", but must be 'sum', 'prod', 'max', 'min', 'avg' or an HcclReduceOp");
}

const char* name_of(Operation operation) { return kOperations.at(static_cast<size_t>(operation)); }

nb::handle default_operation() {
  static const nb::handle sum = PyUnicode_InternFromString("sum");
  return sum;
}

void Reducing::choose(nb::handle given, Operands operands, uint32_t ranks) {
  const Operation operation = to_operation(given);
  const bool is_average = operation == Operation::kAverage;
  if (operation < Operation::kAverage) op = static_cast<HcclReduceOp>(operation);
  if (operation > Operation::kAverage) {
    description.reduction = operation == Operation::kAnd  ? HCCL4PY_REDUCE_AND
                            : operation == Operation::kOr ? HCCL4PY_REDUCE_OR
                                                          : HCCL4PY_REDUCE_XOR;
    return;
  }
  const Element& element = *operands[0].array.element;
  const auto refuse = [&](const char* fix) {
    raise(PyExc_TypeError, "x is ", element.name, ", which op='", name_of(operation),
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
      if (backend().converts_reductions) description.reduction = HCCL4PY_REDUCE_TRUTH;
      for (Operand& operand : operands) operand.is_truth = !backend().converts_reductions;
      break;
    case Element::kOpaque:
      refuse("this type can only be moved, so convert it to a plain number type");
  }
  if (is_average) average(operands, ranks);
}

void Reducing::average(Operands operands, uint32_t ranks) {
  if (backend().converts_reductions) {
    description.reduction = HCCL4PY_REDUCE_AVERAGE;
    return;
  }
  description.reduction = HCCL4PY_REDUCE_SUM_TO_AVERAGE;
  for (Operand& operand : operands) {
    operand.widens = operand.array && is_half(type);
    if (operand.is_written) operand.divisor = ranks;
  }
  if (!is_half(type)) return;
  description.element = operands[0].array.element->engine_number();
  type = HCCL_DATA_TYPE_FP32;
}

void for_each_overlap(Operands operands, bool only_written,
                      const std::function<void(Operand&, Operand&)>& visit) {
  // Arrays' address ranges seldom overlap at all, which sorting shows more cheaply than a
  // RegionSet.
  std::vector<Region> sorted;
  sorted.reserve(operands.size());
  for (const Operand& operand : operands)
    operand.for_each_region([&](Region region) { sorted.push_back(std::move(region)); });
  std::ranges::sort(sorted, {}, &Region::begin);
  if (std::ranges::adjacent_find(
          sorted, [](const Region& a, const Region& b) { return b.begin < a.end; }) == sorted.end())
    return;
  RegionSet<Operand*> counted;
  for (const bool is_written : {true, false}) {
    for (Operand& operand : operands) {
      if (operand.is_written != is_written || operand.array.bytes() == 0) continue;
      const Region region = operand.array.region();
      counted.for_each_overlapping(region, [&](Operand* earlier) { visit(*earlier, operand); });
      if (is_written || !only_written) counted.insert(region, &operand);
    }
  }
}

BlockAddresses::BlockAddresses(const Described& how, const Operand* pair) : how_(how) {
  for (size_t side = 0; side < 2; ++side) {
    if (!pair[side].array.lies_apart || pair[side].staged_address != nullptr) continue;
    for (const Array& member : pair[side].array.members) tables_[side].push_back(member.data);
    (side == 0 ? how_.description.sendBlocks : how_.description.recvBlocks) = tables_[side].data();
  }
}

void keep_blocks_apart(Operands pair, uint32_t rank) {
  if (!backend().reaches_host_memory) return;
  const auto own_block = [&](const Operand& operand) -> const Array& {
    return operand.array.is_by_rank ? operand.array.members[rank] : operand.array;
  };
  const Array& sent = own_block(pair[0]);
  const Array& received = own_block(pair[1]);
  const bool is_in_place = sent.data == received.data && sent.count == received.count;
  std::vector<MemoryUse> uses;
  for (const Operand& operand : pair) {
    for (const Array& piece : operand.array.pieces()) {
      if (piece.layout || piece.device) return;
      if (piece.count != 0 && !(is_in_place && &piece == &sent))
        uses.push_back({piece.region(), operand.is_written});
    }
  }
  std::ranges::sort(uses, {}, [](const MemoryUse& use) { return use.region.begin; });
  const std::byte* used_end = nullptr;
  const std::byte* written_end = nullptr;
  for (const auto& [region, is_written] : uses) {
    if (std::less()(region.begin, is_written ? used_end : written_end)) return;
    used_end = std::max(used_end, region.end, std::less());
    if (is_written) written_end = region.end;
  }
  for (Operand& operand : pair) operand.array.lies_apart = operand.array.is_by_rank;
}

uint64_t total_of(const char* name, const uint64_t* counts, size_t length, size_t stride) {
  uint64_t total = 0;
  for (size_t i = 0; i < length; ++i) {
    if (__builtin_add_overflow(total, counts[i * stride], &total))
      raise(PyExc_OverflowError, "the sum of ", name, " is too large");
  }
  return total;
}

void check_total(const Operand& operand, const char* name, const uint64_t* counts, size_t length,
                 size_t stride) {
  if (const uint64_t total = total_of(name, counts, length, stride); total != operand.array.count) {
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
  // A strided output is written back whole, so the elements between its blocks must be staged too.
  if (!array.is_packed()) {
    whole.is_read = true;
  } else {
    whole.parts = std::move(ranges);
  }
}

Blocks Blocks::equal(size_t count, size_t ranks, size_t units) {
  Blocks blocks(ranks, units);
  for (size_t rank = 0; rank < ranks; ++rank) {
    blocks.counts_[rank] = count * units;
    blocks.displs_[rank] = rank * count * units;
  }
  return blocks;
}

Blocks Blocks::only(uint32_t rank, uint64_t count, size_t ranks) {
  Blocks blocks(ranks, 1);
  blocks.counts_[rank] = count;
  return blocks;
}

void Blocks::check_own(const Operand& own, uint32_t rank) const {
  if (units_ != 0) check_entry(own, name_, rank, counts_[rank] / units_);
}

void check_entry(const Operand& own, const char* list, uint32_t rank, uint64_t entry) {
  if (own.array.count != entry) {
    raise(PyExc_ValueError, own.array.name, " has ", own.array.count, " elements, but ", list, "[",
          rank, "], this rank's entry, is ", entry);
  }
}

}  // namespace hccl4py
