// all_reduce, broadcast, send and recv on a list or a mapping of arrays.
//
// The small arrays of each type are staged together as one *bucket*, and each large array is a
// bucket by itself. One request makes a C call for each bucket. Buckets depend only on the types
// and sizes, so all ranks form the same buckets.
#include <algorithm>

#include "comm/methods.h"
#include "hooks.h"

namespace hccl4py {
namespace {

// From this size, staging an array in and out costs more than one more C call.
constexpr size_t kLargeBytes = size_t{64} * 1024;

const Method kAllReduceList("all_reduce", "a list",
                            HCCL4PY_SHOW_ELEMENTS | HCCL4PY_SHOW_OP | HCCL4PY_SHOW_LIST);
const Method kBroadcastList("broadcast", "a list",
                            HCCL4PY_SHOW_ELEMENTS | HCCL4PY_SHOW_ROOT | HCCL4PY_SHOW_LIST);
const Method kTransferList("_list", "", HCCL4PY_SHOW_ELEMENTS | HCCL4PY_SHOW_LIST);

struct BucketedList {
  BucketedList(nb::handle arrays, Role role, bool is_read);

  std::vector<Operand> buckets;
  uint32_t digest = 0;
};

// Tied weights appear twice. Another rank's weights need not be tied, so each entry keeps its place
// in the calls. Only a reduction stages the repeated entry, since the first C call would change the
// second's input.
void check_repeated(Operands operands, bool is_reduced) {
  for_each_overlap(operands, true, [&](Operand& earlier, Operand& later) {
    const Array& x = earlier.array;
    const Array& y = later.array;
    const bool is_same = x.data == y.data && x.element == y.element && x.count == y.count &&
                         (x.layout && y.layout ? *x.layout == *y.layout : x.layout == y.layout);
    if (!is_same) raise(PyExc_ValueError, "two arrays in x overlap; pass their memory once");
    later.must_stage = is_reduced;
  });
}

BucketedList::BucketedList(nb::handle arrays, Role role, bool is_read) {
  uint64_t hash = 0;
  const auto mix = [&](uint64_t word) {
    hash = (hash + word + 1) * 0x9E3779B97F4A7C15 ^ hash >> 32;
  };
  nb::object values = nb::borrow(arrays);
  if (!is_list(arrays)) {
    const nb::object sorted = hooks.order_mapping(arrays);
    values = sorted[0];
    mix(nb::cast<uint32_t>(sorted[1]));
  }
  const nb::tuple items(values);
  std::vector<Operand> operands;
  operands.reserve(items.size());
  for (const nb::handle item : items) {
    const Array& array = operands.emplace_back(item, "an array in x", role).array;
    if (array.is_npu_tensor() != operands.front().array.is_npu_tensor())
      raise(PyExc_ValueError, "x has both NPU tensors and other arrays; make a call for each kind");
    mix(array.element->engine_number());
    mix(array.count);
  }
  digest = static_cast<uint32_t>(hash >> 32);
  check_repeated(operands, is_read && role == Role::kOutput);

  std::vector<std::pair<const Element*, size_t>> small;  // Each type's place in `buckets`.
  for (Operand& operand : operands) {
    Array& array = operand.array;
    if (array.bytes() == 0) continue;
    const auto found = std::ranges::find(small, array.element, &decltype(small)::value_type::first);
    if (array.bytes() < kLargeBytes && found != small.end()) {
      buckets[found->second].array.append(std::move(array));
      continue;
    }
    if (array.bytes() < kLargeBytes) small.emplace_back(array.element, buckets.size());
    buckets.push_back(std::move(operand));
  }
  // With nothing to move, the ranks still compare their calls.
  if (buckets.empty()) buckets.emplace_back(nb::bytearray(), "x", role);
  for (Operand& bucket : buckets) bucket.is_read = is_read;
}

// Calls launch(data, count, how) for each bucket.
template <class How, class Callable>
void launch_buckets(const std::vector<How>& calls, const Operand* buckets, const Callable& launch) {
  for (size_t i = 0; i < calls.size(); ++i) {
    try {
      launch(buckets[i].address(), buckets[i].array.count * calls[i].units, calls[i]);
    } catch (Failure& failure) {
      if (i == 0) throw;
      failure.explanation += "; the list's other arrays may have been changed";
      throw PartialRefusal(failure);
    }
  }
}

}  // namespace

nb::object all_reduce_list(Communicator& self, nb::handle arrays, nb::handle op, const Mode& mode) {
  BucketedList list(arrays, Role::kOutput, true);
  to_operation(op);
  std::vector<Reducing> calls;
  for (Operand& bucket : list.buckets) {
    calls
        .emplace_back(bucket.array.count != 0 ? op : default_operation(), Operands(&bucket, 1),
                      self.size, mode)
        .belongs_to(kAllReduceList, list.digest);
  }
  return submit(
      self, list.buckets, arrays, mode,
      [calls = std::move(calls)](const Operand* at, HcclComm comm, aclrtStream on) {
        launch_buckets(calls, at, [=](std::byte* data, uint64_t count, const Reducing& how) {
          how.launch(the_library.HcclAllReduce, comm, on, data, data, count, how.type, how.op);
        });
      });
}

nb::object broadcast_list(Communicator& self, nb::handle arrays, uint32_t root, const Mode& mode) {
  const bool is_root = root == self.rank;
  BucketedList list(arrays, is_root ? Role::kInput : Role::kOutput, is_root);
  std::vector<Moving> calls;
  for (const Operand& bucket : list.buckets)
    calls.emplace_back(bucket, mode).belongs_to(kBroadcastList, list.digest);
  return submit(
      self, list.buckets, arrays, mode,
      [calls = std::move(calls), root](const Operand* at, HcclComm comm, aclrtStream on) {
        launch_buckets(calls, at, [=](std::byte* data, uint64_t count, const Moving& how) {
          how.launch(the_library.HcclBroadcast, comm, on, data, count, how.type, root);
        });
      });
}

nb::object transfer_list(Communicator& self, nb::handle arrays, HcclSendRecvType direction,
                         uint32_t peer, uint32_t tag, const Mode& mode) {
  const bool is_send = direction == HCCL_SEND;
  BucketedList list(arrays, is_send ? Role::kInput : Role::kOutput, is_send);
  std::vector<Moving> calls;
  // The engine compares tags, so the digest in the tag makes it compare the lists too.
  for (const Operand& bucket : list.buckets)
    calls.emplace_back(bucket, mode).belongs_to(kTransferList, tag ^ list.digest);
  return self.queue.submit(
      lane_for(direction, peer, 0), list.buckets, is_send ? nb::none() : arrays, mode,
      [calls = std::move(calls), is_send, peer](const Operand* at, HcclComm comm, aclrtStream on) {
        launch_buckets(calls, at, [=](std::byte* data, uint64_t count, const Moving& how) {
          how.launch(is_send ? the_library.HcclSend : the_library.HcclRecv, comm, on, data, count,
                     how.type, peer);
        });
      });
}

}  // namespace hccl4py
