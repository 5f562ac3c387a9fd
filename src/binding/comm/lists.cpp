// all_reduce and broadcast on a list of arrays.
//
// The small arrays of each type are staged together as one *group*, and each large array is a group
// by itself. One request makes a C call for each group. Groups depend only on the types and sizes,
// so the ranks form the same ones.
#include <algorithm>

#include "comm/methods.h"

namespace hccl4py {
namespace {

// From here on, two copies cost more than one more call.
constexpr size_t kLargeBytes = size_t{64} * 1024;

struct Group {
  size_t first;  // Among the operands.
  size_t length;
  uint64_t count;
};

struct GroupedList {
  GroupedList(nb::handle arrays, Role role, bool is_read);

  Operands operands_of(const Group& group) {
    return Operands(operands).subspan(group.first, group.length);
  }

  std::vector<Operand> operands;
  std::vector<Group> groups;
  uint32_t digest = 0;

 private:
  void check_overlaps();
};

GroupedList::GroupedList(nb::handle arrays, Role role, bool is_read) {
  const nb::tuple items(arrays);
  std::vector<std::vector<Operand>> members;
  std::vector<std::pair<const Element*, size_t>> small;  // Each type's place in `members`.
  uint64_t hash = 0;
  size_t on_npu = 0;
  for (const nb::handle item : items) {
    Operand operand(item, "an array in x", role);
    operand.is_read = is_read;
    const Array& array = operand.array;
    on_npu += array.is_npu_tensor() ? 1 : 0;
    for (const uint64_t word : {uint64_t{array.element->engine_number()}, uint64_t{array.count}})
      hash = (hash + word + 1) * 0x9E3779B97F4A7C15 ^ hash >> 32;
    if (array.bytes() == 0) continue;
    const auto found = std::ranges::find(small, array.element, &decltype(small)::value_type::first);
    if (array.bytes() < kLargeBytes && found != small.end()) {
      members[found->second].push_back(std::move(operand));
      continue;
    }
    if (array.bytes() < kLargeBytes) small.emplace_back(array.element, members.size());
    members.emplace_back().reserve(members.size() == 1 ? items.size() : 1);
    members.back().push_back(std::move(operand));
  }
  if (on_npu != 0 && on_npu != items.size())
    raise(PyExc_ValueError, "x has both NPU tensors and other arrays; make a call for each kind");
  digest = static_cast<uint32_t>(hash >> 32);

  operands.reserve(items.size());
  for (std::vector<Operand>& each : members) {
    Group& group = groups.emplace_back(Group{operands.size(), each.size(), 0});
    for (Operand& operand : each) {
      group.count += operand.array.count;
      operand.must_stage = each.size() > 1;
      operand.joins_previous = operands.size() != group.first;
      operands.push_back(std::move(operand));
    }
  }
  // With nothing to move, the ranks still compare their calls.
  if (groups.empty()) {
    operands.emplace_back(nb::bytearray(), "x", role);
    groups.push_back({0, 1, 0});
  }
  check_overlaps();
}

// Tied weights appear twice. Staged, both copies get the same result.
void GroupedList::check_overlaps() {
  for_each_overlap(operands, false, [](Operand& a, Operand& b) {
    const Array& x = a.array;
    const Array& y = b.array;
    const bool is_same = x.data == y.data && x.element == y.element && x.count == y.count &&
                         (x.layout && y.layout ? *x.layout == *y.layout : x.layout == y.layout);
    if (!is_same) raise(PyExc_ValueError, "two arrays in x overlap; pass their memory once");
    a.must_stage = b.must_stage = true;
  });
}

// Calls launch(data, count, how) for each group.
template <class How, class Callable>
void launch_groups(const std::vector<std::pair<Group, How>>& calls, const Operand* operands,
                   const Callable& launch) {
  for (const auto& [group, how] : calls) {
    try {
      launch(operands[group.first].address(), group.count * how.units, how);
    } catch (Failure& failure) {
      if (group.first == 0) throw;
      failure.explanation += "; the list's other arrays may have been changed";
      throw PartialRefusal(failure);
    }
  }
}

}  // namespace

nb::object all_reduce_list(Communicator& self, nb::handle arrays, nb::handle op, Mode mode) {
  GroupedList list(arrays, Role::kOutput, true);
  operation_name(op);
  std::vector<std::pair<Group, Reducing>> calls;
  for (const Group& group : list.groups) {
    Reducing how(group.count != 0 ? op : default_operation(), list.operands_of(group), self.size());
    how.belongs_to("all_reduce list", list.digest);
    calls.emplace_back(group, how);
  }
  return submit(
      self, list.operands, arrays, mode,
      [calls = std::move(calls)](const Operand* at, HcclComm comm, aclrtStream on) {
        launch_groups(calls, at, [=](std::byte* data, uint64_t count, const Reducing& how) {
          how.launch(the_library.HcclAllReduce, comm, on, data, data, count, how.type, how.op);
        });
      });
}

nb::object broadcast_list(Communicator& self, nb::handle arrays, uint32_t root, Mode mode) {
  const bool is_root = root == self.rank();
  GroupedList list(arrays, is_root ? Role::kInput : Role::kOutput, is_root);
  std::vector<std::pair<Group, Moving>> calls;
  for (const Group& group : list.groups) {
    Moving how(list.operands[group.first]);
    how.belongs_to("broadcast list", list.digest);
    calls.emplace_back(group, how);
  }
  return submit(self, list.operands, arrays, mode,
                [calls = std::move(calls), root](const Operand* at, HcclComm comm, aclrtStream on) {
                  launch_groups(calls, at, [=](std::byte* data, uint64_t count, const Moving& how) {
                    how.launch(the_library.HcclBroadcast, comm, on, data, count, how.type, root);
                  });
                });
}

}  // namespace hccl4py
