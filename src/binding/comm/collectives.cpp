// Communicator's collectives. In a launch, operand 0 is the input and operand 1 the output.
#include "comm/methods.h"
#include "hooks.h"

namespace hccl4py {
namespace {

using Object = nb::handle;

// An input and an output. A missing one is an empty Operand.
struct Pair {
  Operand& x() { return both[0]; }
  Operand& out() { return both[1]; }
  std::array<Operand, 2> both;
};

Operand in_place(Object x) {
  Operand operand(x, "x", Role::kOutput);
  operand.is_read = true;
  return operand;
}

// `out`, or a new array of x's kind with `times / parts` as many elements.
Operand output_like(Communicator& self, Object out, Object x, uint32_t times, uint32_t parts) {
  if (!out.is_none()) return output(out);
  return output(hooks.allocate_like(nb::find(self), x, times, parts));
}

// Describes `x`, and an output that is `times / parts` as large.
Pair scaled_pair(Communicator& self, Object x, Object out, uint32_t times, uint32_t parts) {
  Pair pair{{input(x), output_like(self, out, x, times, parts)}};
  check_divisible(pair.x(), parts);

  check_output(pair.x(), pair.out(), pair.x().array.count / parts * times);
  return pair;
}

// For the two reductions that may work in place. With one array, `out` is left empty.
Pair reduction_pair(Object x, Object out) {
  const bool is_one_array = out.is_none() || out.is(x);
  Pair pair{{is_one_array ? in_place(x) : input(x), is_one_array ? Operand() : output(out)}};
  if (is_one_array) return pair;
  check_output(pair.x(), pair.out(), pair.x().array.count);
  check_apart(pair.x(), pair.out(), pair.x().array.data == pair.out().array.data);
  return pair;
}

Object result_of(const Operand& operand) {
  return operand.array ? Object(operand.array.object) : nb::none();
}

bool is_block_of(const Operand& part, const Operand& whole, uint32_t index) {
  return part.array.data == whole.array.data + index * part.array.bytes();
}

template <class Callable>
nb::object submit(Communicator& self, Operands operands, Object result, Mode mode,
                  const Callable& launch) {
  return self.submit(LaneId::kCollectives, operands, result, mode, launch);
}

nb::object all_reduce(Communicator& self, Object x, Object out, Object op, Object async_op,
                      Object stream) {
  if (is_number(x)) [[unlikely]] {
    if (!out.is_none() || !Mode(async_op, stream).blocks())
      raise(PyExc_TypeError, "x is a number, which takes no out, async_op or stream");
    return hooks.all_reduce_number(nb::find(self), x, operation_name(op));
  }
  Pair pair = reduction_pair(x, out);
  const size_t target = pair.out().array ? 1 : 0;
  const Reducing how(op, pair.x(), pair.both[target], self.size());
  return submit(self, pair.both, result_of(pair.both[target]), {async_op, stream},
                [=](const Operand* at, HcclComm comm, aclrtStream on) {
                  launch(the_library.HcclAllReduce, comm, on, at[0].address(), at[target].address(),
                         at[0].array.count * how.units, how.type, how.op);
                });
}

nb::object reduce(Communicator& self, Object x, Object out, Object root_object, Object op,
                  Object async_op, Object stream) {
  const uint32_t root = to_member(root_object, "root", self.size());
  const bool is_root = root == self.rank();
  Pair pair = is_root ? reduction_pair(x, out) : Pair{{input(x), {}}};
  // HCCL wants a receive buffer on every rank, and a chip may write to it.
  if (!is_root && pair.x().array.device && the_library.needs_device_memory)
    pair.out().scratch_bytes = pair.x().array.bytes();
  const size_t target = pair.out().array || pair.out().scratch_bytes != 0 ? 1 : 0;
  const Reducing how(op, pair.x(), pair.both[target], is_root ? self.size() : 1);
  return submit(self, pair.both, is_root ? result_of(pair.both[target]) : nb::none(),
                {async_op, stream}, [=](const Operand* at, HcclComm comm, aclrtStream on) {
                  launch(the_library.HcclReduce, comm, on, at[0].address(), at[target].address(),
                         at[0].array.count * how.units, how.type, how.op, root);
                });
}

nb::object broadcast(Communicator& self, Object x, Object root_object, Object async_op,
                     Object stream) {
  const uint32_t root = to_member(root_object, "root", self.size());
  Operand operand(x, "x", root == self.rank() ? Role::kInput : Role::kOutput);
  const Moving how(operand);
  return submit(self, {&operand, 1}, x, {async_op, stream},
                [=](const Operand* at, HcclComm comm, aclrtStream on) {
                  launch(the_library.HcclBroadcast, comm, on, at[0].address(), how.count, how.type,
                         root);
                });
}

nb::object all_gather(Communicator& self, Object x, Object out, Object async_op, Object stream) {
  Pair pair = scaled_pair(self, x, out, self.size(), 1);
  check_apart(pair.x(), pair.out(), is_block_of(pair.x(), pair.out(), self.rank()));
  const Moving how(pair.x());
  return submit(self, pair.both, result_of(pair.out()), {async_op, stream},
                [=](const Operand* at, HcclComm comm, aclrtStream on) {
                  launch(the_library.HcclAllGather, comm, on, at[0].address(), at[1].address(),
                         how.count, how.type);
                });
}

nb::object reduce_scatter(Communicator& self, Object x, Object out, Object op, Object async_op,
                          Object stream) {
  Pair pair = scaled_pair(self, x, out, 1, self.size());
  check_apart(pair.x(), pair.out(), is_block_of(pair.out(), pair.x(), self.rank()));
  const Reducing how(op, pair.x(), pair.out(), self.size());
  return submit(self, pair.both, result_of(pair.out()), {async_op, stream},
                [=](const Operand* at, HcclComm comm, aclrtStream on) {
                  launch(the_library.HcclReduceScatter, comm, on, at[0].address(), at[1].address(),
                         at[1].array.count * how.units, how.type, how.op);
                });
}

nb::object scatter(Communicator& self, Object x, Object out, Object root_object, Object async_op,
                   Object stream) {
  const uint32_t root = to_member(root_object, "root", self.size());
  Pair pair = root == self.rank() ? scaled_pair(self, x, out, 1, self.size())
                                  : Pair{{Operand(), output(out)}};
  if (root == self.rank()) {
    check_apart(pair.x(), pair.out(),
                is_block_of(pair.out(), pair.x(), root) || is_block_of(pair.out(), pair.x(), 0));
  }
  const Moving how(pair.out());
  return submit(self, pair.both, result_of(pair.out()), {async_op, stream},
                [=](const Operand* at, HcclComm comm, aclrtStream on) {
                  launch(the_library.HcclScatter, comm, on, at[0].address(), at[1].address(),
                         how.count, how.type, root);
                });
}

nb::object all_to_all(Communicator& self, Object x, Object out, Object async_op, Object stream) {
  Pair pair = scaled_pair(self, x, out, self.size(), self.size());
  check_apart(pair.x(), pair.out(), false);
  const Moving how(pair.x());
  const uint64_t count = how.count / self.size();
  return submit(self, pair.both, result_of(pair.out()), {async_op, stream},
                [=](const Operand* at, HcclComm comm, aclrtStream on) {
                  launch(the_library.HcclAlltoAll, comm, on, at[0].address(), count, how.type,
                         at[1].address(), count, how.type);
                });
}

// For the V forms, whose sizes come from their counts.
Pair uneven_pair(Object x, Object out) {
  Pair pair{{input(x), output(out)}};
  check_output(pair.x(), pair.out(), pair.out().array.count);
  check_apart(pair.x(), pair.out(), false);
  return pair;
}

nb::object all_gather_v(Communicator& self, Object x, Object out, Object counts, Object displs,
                        Object async_op, Object stream) {
  Pair pair = uneven_pair(x, out);
  const Moving how(pair.x());
  const Blocks blocks(pair.out(), {counts, "counts"}, {displs, "displs"}, self.size(), how.units);
  blocks.check_own(pair.x(), self.rank());
  return submit(self, pair.both, out, {async_op, stream},
                [=](const Operand* at, HcclComm comm, aclrtStream on) {
                  launch(the_library.HcclAllGatherV, comm, on, at[0].address(), how.count,
                         at[1].address(), blocks.counts(), blocks.displs(), how.type);
                });
}

nb::object reduce_scatter_v(Communicator& self, Object x, Object out, Object counts, Object op,
                            Object displs, Object async_op, Object stream) {
  Pair pair = uneven_pair(x, out);
  const Reducing how(op, pair.x(), pair.out(), self.size());
  const Blocks blocks(pair.x(), {counts, "counts"}, {displs, "displs"}, self.size(), how.units);
  blocks.check_own(pair.out(), self.rank());
  return submit(self, pair.both, out, {async_op, stream},
                [=](const Operand* at, HcclComm comm, aclrtStream on) {
                  launch(the_library.HcclReduceScatterV, comm, on, at[0].address(), blocks.counts(),
                         blocks.displs(), at[1].address(), at[1].array.count * how.units, how.type,
                         how.op);
                });
}

// HCCL compares the two pointers even where nothing is sent.
const void* unless_empty(const Operand& operand) {
  return operand.array && operand.array.bytes() != 0 ? operand.address() : nullptr;
}

nb::object all_to_all_v(Communicator& self, Object x, Object out, Object send_counts,
                        Object recv_counts, Object send_displs, Object recv_displs, Object async_op,
                        Object stream) {
  Pair pair = uneven_pair(x, out);
  const Moving how(pair.x());
  const Blocks sent(pair.x(), {send_counts, "send_counts"}, {send_displs, "send_displs"},
                    self.size(), how.units);
  const Blocks received(pair.out(), {recv_counts, "recv_counts"}, {recv_displs, "recv_displs"},
                        self.size(), how.units);
  if (sent.counts()[self.rank()] != received.counts()[self.rank()]) {
    raise(PyExc_ValueError, "send_counts[", self.rank(), "] and recv_counts[", self.rank(),
          "] must be equal: both are what this rank sends itself");
  }
  return submit(self, pair.both, out, {async_op, stream},
                [=](const Operand* at, HcclComm comm, aclrtStream on) {
                  launch(the_library.HcclAlltoAllV, comm, on, unless_empty(at[0]), sent.counts(),
                         sent.displs(), how.type, unless_empty(at[1]), received.counts(),
                         received.displs(), how.type);
                });
}

nb::object all_to_all_vc(Communicator& self, Object x, Object out, Object matrix, Object async_op,
                         Object stream) {
  Pair pair = uneven_pair(x, out);
  const Moving how(pair.x());
  const size_t size = self.size();
  Counts counts(matrix, "matrix", size, Counts::Shape::kMatrix);
  check_total(pair.x(), "this rank's row of matrix", counts.data() + self.rank() * size, size, 1);
  check_total(pair.out(), "this rank's column of matrix", counts.data() + self.rank(), size, size);
  for (size_t i = 0; i < size * size; ++i) counts[i] *= how.units;
  return submit(
      self, pair.both, out, {async_op, stream},
      [how, counts = std::move(counts)](const Operand* at, HcclComm comm, aclrtStream on) {
        launch(the_library.HcclAlltoAllVC, comm, on, unless_empty(at[0]), counts.data(), how.type,
               unless_empty(at[1]), how.type);
      });
}

// HCCL has no gather. As an all-to-all, it is compared across the ranks like any collective.
nb::object gather(Communicator& self, Object x, Object out, Object root_object, Object async_op,
                  Object stream) {
  const uint32_t root = to_member(root_object, "root", self.size());
  const bool is_root = root == self.rank();
  Pair pair = is_root ? scaled_pair(self, x, out, self.size(), 1) : Pair{{input(x), {}}};
  const Moving how(pair.x());
  Counts sent(self.size());
  Counts received(self.size());
  Counts places(self.size());
  const Counts zeros(self.size());
  sent[root] = how.count;
  for (uint32_t rank = 0; is_root && rank < self.size(); ++rank) {
    received[rank] = how.count;
    places[rank] = rank * how.count;
  }
  const bool is_in_place = is_root && is_block_of(pair.x(), pair.out(), root);
  check_apart(pair.x(), pair.out(), is_in_place);
  const bool skips_own = is_in_place && !needs_host_work(pair.out());
  if (skips_own) sent[root] = received[root] = 0;
  return submit(self, pair.both, result_of(pair.out()), {async_op, stream},
                [=](const Operand* at, HcclComm comm, aclrtStream on) {
                  launch(the_library.HcclAlltoAllV, comm, on,
                         skips_own ? nullptr : unless_empty(at[0]), sent.data(), zeros.data(),
                         how.type, unless_empty(at[1]), received.data(), places.data(), how.type);
                });
}

nb::object barrier(Communicator& self, Object async_op, Object stream) {
  return submit(self, {}, nb::none(), {async_op, stream},
                [](const Operand* /*at*/, HcclComm comm, aclrtStream on) {
                  launch(the_library.HcclBarrier, comm, on);
                });
}

}  // namespace

void bind_collectives(nb::handle type) {
  bind_method<all_reduce>(
      type, "all_reduce", "x, out=None, *, op='sum'",
      "Reduce `x` across the ranks into `out`, or in place, and return that.\n\n"
      "`out` has as many elements as `x`. A Python number gives a Python number.\n"
      "`op` is 'sum', 'prod', 'max', 'min', an HcclReduceOp, or 'avg' for floats.");
  bind_method<reduce>(
      type, "reduce", "x, out=None, *, root=0, op='sum'",
      "Reduce `x` onto `root`, into `out` or in place, and return that; None on the other "
      "ranks.\n\n"
      "`out` has as many elements as `x`, and is used on the root only.");
  bind_method<broadcast>(
      type, "broadcast", "x, *, root=0",
      "Overwrite `x`, of the same size on every rank, with the root's, and return it.");
  bind_method<all_gather>(
      type, "all_gather", "x, out=None, *",
      "Return every rank's `x`, joined in rank order along the first axis.\n\n"
      "`out` has `size` times as many elements as `x`, which may be this rank's block of it.");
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
  bind_method<all_gather_v>(
      type, "all_gather_v", "x, out, counts, *, displs=None",
      "Fill `out` with counts[i] elements from each rank i, and return it.\n\n"
      "`x` has counts[rank] elements. The blocks are packed, and fill `out`, unless "
      "`displs` places them.");
  bind_method<reduce_scatter_v>(
      type, "reduce_scatter_v", "x, out, counts, *, op='sum', displs=None",
      "Reduce `x`, give rank i its block of counts[i] elements in `out`, and return that.\n\n"
      "The blocks are packed, and fill `x`, unless `displs` places them.");
  bind_method<all_to_all_v>(
      type, "all_to_all_v",
      "x, out, send_counts, recv_counts, *, send_displs=None, recv_displs=None",
      "Send send_counts[i] elements to each rank i, receive recv_counts[i], and return `out`.\n\n"
      "The blocks are packed, and fill their array, unless displacements place them.");
  bind_method<all_to_all_vc>(
      type, "all_to_all_vc", "x, out, matrix, *",
      "Exchange packed blocks, rank i sending matrix[i][j] elements to rank j, and return "
      "`out`.\n\n"
      "`x` has the sum of this rank's row, and `out` the sum of its column.");
  bind_method<gather>(
      type, "gather", "x, out=None, *, root=0",
      "Return on `root` every rank's `x`, joined along the first axis; None on the other ranks.\n\n"
      "`out` has `size` times as many elements as `x`, and is used on the root only.");
  bind_method<barrier>(type, "barrier", "*", "Wait until every rank has called barrier.");
}

}  // namespace hccl4py
