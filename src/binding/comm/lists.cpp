// all_reduce and broadcast on a list of arrays.
//
// The small arrays of each type are staged together as one *bucket*, and each large array is a
// bucket by itself. One request makes a C call for each. Buckets depend only on the types and
// sizes, so all ranks form the same ones.
#include <algorithm>

#include "comm/methods.h"

namespace hccl4py {
namespace {

// From here on, two copies cost more than one more call.
constexpr size_t kLargeBytes = size_t{64} * 1024;

struct Bucket {
  size_t first;  // Among the operands.
  size_t length;
  uint64_t count;
};

struct BucketedList {
  BucketedList(nb::handle arrays, Role role, bool is_read);

  Operands operands_of(const Bucket& bucket) {
    return Operands(operands).subspan(bucket.first, bucket.length);
  }

  std::vector<Operand> operands;
  std::vector<Bucket> buckets;
  uint32_t digest = 0;

 private:
  void check_overlaps();
};

BucketedList::BucketedList(nb::handle arrays, Role role, bool is_read) {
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
    Bucket& bucket = buckets.emplace_back(Bucket{operands.size(), each.size(), 0});
    for (Operand& operand : each) {
      bucket.count += operand.array.count;
      operand.must_stage = each.size() > 1;
      operand.joins_previous = operands.size() != bucket.first;
      operands.push_back(std::move(operand));
    }
  }
  // With nothing to move, the ranks still compare their calls.
  if (buckets.empty()) {
    operands.emplace_back(nb::bytearray(), "x", role);
    buckets.push_back({0, 1, 0});
  }
  check_overlaps();
}

// Tied weights appear twice. Staged, both copies get the same result.
void BucketedList::check_overlaps() {
  for_each_overlap(operands, false, [](Operand& a, Operand& b) {
    const Array& x = a.array;
    const Array& y = b.array;
    const bool is_same = x.data == y.data && x.element == y.element && x.count == y.count &&
                         (x.layout && y.layout ? *x.layout == *y.layout : x.layout == y.layout);
    if (!is_same) raise(PyExc_ValueError, "two arrays in x overlap; pass their memory once");
    a.must_stage = b.must_stage = true;
  });
}

// Calls launch(data, count, how) for each bucket.
template <class How, class Callable>
void launch_buckets(const std::vector<std::pair<Bucket, How>>& calls, const Operand* operands,
                    const Callable& launch) {
  for (const auto& [bucket, how] : calls) {
    try {
      launch(operands[bucket.first].address(), bucket.count * how.units, how);
    } catch (Failure& failure) {
      if (bucket.first == 0) throw;
      failure.explanation += "; the list's other arrays may have been changed";
      throw PartialRefusal(failure);
    }
  }
}

}  // namespace

nb::object all_reduce_list(Communicator& self, nb::handle arrays, nb::handle op, Mode mode) {
  BucketedList list(arrays, Role::kOutput, true);
  operation_name(op);
  std::vector<std::pair<Bucket, Reducing>> calls;
  for (const Bucket& bucket : list.buckets) {
    Reducing how(bucket.count != 0 ? op : default_operation(), list.operands_of(bucket),
                 self.size());
    how.belongs_to("all_reduce list", list.digest);
    calls.emplace_back(bucket, how);
  }
  return submit(
      self, list.operands, arrays, mode,
      [calls = std::move(calls)](const Operand* at, HcclComm comm, aclrtStream on) {
        launch_buckets(calls, at, [=](std::byte* data, uint64_t count, const Reducing& how) {
          how.launch(the_library.HcclAllReduce, comm, on, data, data, count, how.type, how.op);
        });
      });
}

nb::object broadcast_list(Communicator& self, nb::handle arrays, uint32_t root, Mode mode) {
  const bool is_root = root == self.rank();
  BucketedList list(arrays, is_root ? Role::kInput : Role::kOutput, is_root);
  std::vector<std::pair<Bucket, Moving>> calls;
  for (const Bucket& bucket : list.buckets) {
    Moving how(list.operands[bucket.first]);
    how.belongs_to("broadcast list", list.digest);
    calls.emplace_back(bucket, how);
  }
  return submit(
      self, list.operands, arrays, mode,
      [calls = std::move(calls), root](const Operand* at, HcclComm comm, aclrtStream on) {
        launch_buckets(calls, at, [=](std::byte* data, uint64_t count, const Moving& how) {
          how.launch(the_library.HcclBroadcast, comm, on, data, count, how.type, root);
        });
      });
}

}  // namespace hccl4py
