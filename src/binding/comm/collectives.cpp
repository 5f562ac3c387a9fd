// Communicator's collectives whose blocks are all of one size.
#include "comm/methods.h"
#include "comm/numbers.h"
#include "comm/outputs.h"
#include "data_types.h"

namespace hccl4py {
namespace {

using Object = nb::handle;

Operand in_place(Object x) {
  Operand operand(x, "x", Role::kOutput);
  operand.is_read = true;
  return operand;
}

// For the two reductions that may work in place. With one array, `out` is left empty.
Pair reduction_pair(Object x, Object out) {
  const bool is_one_array = out.is_none() || out.is(x);
  Pair pair{{is_one_array ? in_place(x) : input(x), is_one_array ? Operand() : output(out)}};
  if (is_one_array) return pair;
  check_output(pair.x(), pair.out(), pair.x().array.count);
  check_apart(pair.x(), pair.out(), is_block_of(pair.x(), pair.out(), 0));
  return pair;
}

// Copying a transposed array to C order and back costs many times its reduction. The copies are
// needless if all ranks have the same layout. Returns the layout's digest if so, and otherwise 0.
uint32_t flatten_if_alike(Communicator& self, Operand& operand, const Mode& mode) {
  constexpr size_t kLeastBytes = size_t{16} << 10;
  Array& x = operand.array;
  if (!backend().reaches_host_memory || !mode.blocks() || mode.origin != 0 ||
      x.bytes() < kLeastBytes || x.layout->has_gaps())
    return 0;
  self.check_usable();
  const RequestQueue::UseScope in_use(self.queue);
  const uint32_t digest = x.layout->digest() | 1;
  bool is_alike = false;
  {
    HcclComm comm = self.pointer();
    const WithoutGil released;
    call(the_library.Hccl4pyCommMatchLayout, comm, digest, &is_alike);
  }
  if (!is_alike) return 0;
  x.data += std::exchange(x.layout, nullptr)->begin();
  return digest;
}

nb::object all_reduce(Communicator& self, const Mode& mode, Object x, Object out, Object op) {
  if (is_number(x)) [[unlikely]] {
    check_number_call(out, mode);
    return all_reduce_number(self, mode, x, op);
  }
  if (is_several(x)) [[unlikely]] {
    if (!out.is_none())
      raise(PyExc_TypeError,
            "x is a list or a mapping, which is reduced in place and takes no out");
    return all_reduce_list(self, x, op, mode);
  }
  Pair pair = reduction_pair(x, out);
  const size_t target = pair.out().array ? 1 : 0;
  Reducing how(op, pair.both, self.size, mode);
  // The ranks compare the digest, in case another thread's call has come between the layout check
  // and this call.
  if (target == 0 && pair.x().array.layout) [[unlikely]]
    how.description.tag = flatten_if_alike(self, pair.x(), mode);
  return submit(self, pair.both, result_of(pair.both[target]), mode,
                [=](const Operand* at, HcclComm comm, aclrtStream on) {
                  how.launch(the_library.HcclAllReduce, comm, on, at[0].address(),
                             at[target].address(), at[0].array.count * how.units, how.type, how.op);
                });
}

nb::object reduce(Communicator& self, const Mode& mode, Object x, Object out, Object root_object,
                  Object op) {
  const uint32_t root = to_member(root_object, "root", self.size);
  if (is_number(x)) [[unlikely]] {
    check_number_call(out, mode);
    return reduce_number(self, mode, x, op, root);
  }
  const bool is_root = root == self.rank;
  check_no_gradient(out, "out");
  Pair pair = is_root ? reduction_pair(x, out) : Pair{{input(x), {}}};
  const Reducing how(op, pair.both, self.size, mode);
  // HCCL wants a receive buffer on every rank, and a chip may write to it.
  if (!is_root && pair.x().array.device && backend().writes_output_off_root)
    pair.out().scratch_bytes = pair.x().array.count * how.units * element_bytes(how.type);
  const size_t target = pair.out().array || pair.out().scratch_bytes != 0 ? 1 : 0;
  return submit(self, pair.both, is_root ? result_of(pair.both[target]) : nb::none(), mode,
                [=](const Operand* at, HcclComm comm, aclrtStream on) {
                  how.launch(the_library.HcclReduce, comm, on, at[0].address(),
                             at[target].address(), at[0].array.count * how.units, how.type, how.op,
                             root);
                });
}

nb::object broadcast(Communicator& self, const Mode& mode, Object x, Object root_object) {
  const uint32_t root = to_member(root_object, "root", self.size);
  if (is_number(x) || (x.is_none() && root != self.rank)) [[unlikely]] {
    check_number_call(nb::none(), mode);
    return broadcast_number(self, mode, x, root);
  }
  if (is_several(x)) [[unlikely]]
    return broadcast_list(self, x, root, mode);
  return broadcast_array(self, mode, x, root);
}

nb::object all_gather(Communicator& self, const Mode& mode, Object x, Object out) {
  if (is_number(x) && !is_numpy_scalar(x)) [[unlikely]] {
    check_number_call(out, mode);
    return all_gather_number(self, mode, x);
  }
  return all_gather_array(self, mode, x, out);
}

nb::object reduce_scatter(Communicator& self, const Mode& mode, Object x, Object out, Object op) {
  Pair pair = scaled_pair(self, x, out, 1, self.size);
  check_apart(pair.x(), pair.out(),
              is_block_of(pair.out(), pair.x(), self.rank * pair.out().array.bytes()));
  const Reducing how(op, pair.both, self.size, mode);
  return submit(self, pair.both, result_of(pair.out()), mode,
                [=](const Operand* at, HcclComm comm, aclrtStream on) {
                  BlockAddresses(how, at).launch(the_library.HcclReduceScatter, comm, on,
                                                 at[0].address(), at[1].address(),
                                                 at[1].array.count * how.units, how.type, how.op);
                });
}

nb::object scatter(Communicator& self, const Mode& mode, Object x, Object out, Object root_object) {
  const uint32_t root = to_member(root_object, "root", self.size);
  check_no_gradient(x, "x");
  Pair pair =
      root == self.rank ? scaled_pair(self, x, out, 1, self.size) : Pair{{Operand(), output(out)}};
  if (root == self.rank) {
    check_apart(pair.x(), pair.out(),
                is_block_of(pair.out(), pair.x(), root * pair.out().array.bytes()) ||
                    is_block_of(pair.out(), pair.x(), 0));
  }
  const Moving how(pair.out(), mode);
  return submit(self, pair.both, result_of(pair.out()), mode,
                [=](const Operand* at, HcclComm comm, aclrtStream on) {
                  // Ascend 950 wants an input on every rank, though it reads only the root's.
                  how.launch(the_library.HcclScatter, comm, on, at[at[0].array ? 0 : 1].address(),
                             at[1].address(), how.count, how.type, root);
                });
}

nb::object all_to_all(Communicator& self, const Mode& mode, Object x, Object out) {
  Pair pair = scaled_pair(self, x, out, self.size, self.size);
  check_apart(pair.x(), pair.out(), false);
  const Moving how(pair.x(), mode);
  const uint64_t count = how.count / self.size;
  return submit(self, pair.both, result_of(pair.out()), mode,
                [=](const Operand* at, HcclComm comm, aclrtStream on) {
                  how.launch(the_library.HcclAlltoAll, comm, on, at[0].address(), count, how.type,
                             at[1].address(), count, how.type);
                });
}

const Method kBarrier("barrier", "", 0);

nb::object barrier(Communicator& self, const Mode& mode) {
  Described how(mode);
  if (backend().has_bounded_barrier) {
    return submit(self, {}, nb::none(), mode,
                  [=](const Operand* /*at*/, HcclComm comm, aclrtStream on) {
                    how.launch(the_library.HcclBarrier, comm, on);
                  });
  }
  Operand scratch;
  scratch.scratch_bytes = sizeof(int32_t);
  how.belongs_to(kBarrier, 0);
  return submit(self, {&scratch, 1}, nb::none(), mode,
                [=](const Operand* at, HcclComm comm, aclrtStream on) {
                  how.launch(the_library.HcclAllReduce, comm, on, at[0].address(), at[0].address(),
                             uint64_t{1}, HCCL_DATA_TYPE_INT32, HCCL_REDUCE_MAX);
                });
}

}  // namespace

nb::object broadcast_array(Communicator& self, const Mode& mode, Object x, uint32_t root) {
  Operand operand(x, "x", root == self.rank ? Role::kInput : Role::kOutput);
  const Moving how(operand, mode);
  return submit(self, {&operand, 1}, result_of(operand), mode,
                [=](const Operand* at, HcclComm comm, aclrtStream on) {
                  how.launch(the_library.HcclBroadcast, comm, on, at[0].address(), how.count,
                             how.type, root);
                });
}

nb::object all_gather_array(Communicator& self, const Mode& mode, Object x, Object out) {
  Pair pair = scaled_pair(self, x, out, self.size, 1);
  check_apart(pair.x(), pair.out(),
              is_block_of(pair.x(), pair.out(), self.rank * pair.x().array.bytes()));
  const Moving how(pair.x(), mode);
  return submit(self, pair.both, result_of(pair.out()), mode,
                [=](const Operand* at, HcclComm comm, aclrtStream on) {
                  BlockAddresses(how, at).launch(the_library.HcclAllGather, comm, on,
                                                 at[0].address(), at[1].address(), how.count,
                                                 how.type);
                });
}

Pair scaled_pair(Communicator& self, Object x, Object out, uint32_t times, uint32_t parts) {
  Pair pair{{input(x), out.is_none() ? Operand() : output(out)}};
  check_divisible(pair.x(), parts);
  if (out.is_none()) pair.out() = output(allocate_like(self, pair.x().array, times, parts));
  check_output(pair.x(), pair.out(), pair.x().array.count / parts * times);
  return pair;
}

void bind_collectives(nb::handle type) {
  bind_method<all_reduce>(
      type, "all_reduce", "x, out=None, *, op='sum'",
      "Reduce `x` across the ranks into `out`, or in place, and return that.\n\n"
      "`out` has as many elements as `x`. A number gives a number, and a list or a mapping of\n"
      "arrays is reduced in place as one call.\n"
      "`op` is 'sum', 'prod', 'max', 'min', 'avg' for floats, an HcclReduceOp, or torch's "
      "ReduceOp.");
  bind_method<reduce>(
      type, "reduce", "x, out=None, *, root=0, op='sum'",
      "Reduce `x` onto `root`, into `out` or in place, and return that; None on the other "
      "ranks.\n\n"
      "`out` has as many elements as `x`, and is used on the root only. A number gives a number.");
  bind_method<broadcast>(
      type, "broadcast", "x, *, root=0",
      "Overwrite `x`, of the same size on every rank, with the root's, and return it.\n\n"
      "`x` may be a list or a mapping of arrays. For a number, or None off the root, it returns "
      "the root's "
      "number.");
  bind_method<all_gather>(
      type, "all_gather", "x, out=None, *",
      "Return every rank's `x`, joined in rank order along the first axis.\n\n"
      "`out` has `size` times as many elements as `x`, which may be this rank's block of it.\n"
      "A Python number gives a list of numbers.");
  bind_method<reduce_scatter>(
      type, "reduce_scatter", "x, out=None, *, op='sum'",
      "Reduce `x` across the ranks, and return this rank's block of the result.\n\n"
      "`out` has one `size`th of the elements of `x`, and may be this rank's block of it.");
  bind_method<scatter>(
      type, "scatter", "x, out, *, root=0",
      "Fill `out` with this rank's block of the root's `x`, and return it.\n\n"
      "`out` has one `size`th of the elements of `x`, which may be None off the root.");
  bind_method<all_to_all>(
      type, "all_to_all", "x, out=None, *",
      "Send block i of `x` to rank i, and return the blocks received, in rank order.\n\n"
      "`x` has `size` equal blocks, and `out` as many elements as `x`.");
  bind_method<barrier>(type, "barrier", "*", "Wait until every rank has called barrier.");
}

}  // namespace hccl4py
