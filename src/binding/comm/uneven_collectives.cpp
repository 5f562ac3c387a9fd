// Communicator's collectives whose blocks come with counts, and gather, which HCCL lacks.
#include "comm/methods.h"
#include "comm/numbers.h"
#include "comm/outputs.h"

namespace hccl4py {
namespace {

using Object = nb::handle;

Pair uneven_pair(Operand x, Object out) {
  Pair pair{{std::move(x), output(out)}};
  check_output(pair.x(), pair.out(), pair.out().array.count);
  return pair;
}

// `out`, or a new array of x's kind for these blocks.
Pair gathering_pair(Communicator& self, Object x, Object out, Object counts) {
  Operand own = input(x);
  if (!out.is_none()) return uneven_pair(std::move(own), out);
  const Counts checked_counts(counts, "counts", self.size);
  const nb::object made = allocate_blocks(self, own.array, {checked_counts.data(), self.size});
  return uneven_pair(std::move(own), made);
}

// HCCL compares the send and receive pointers even where nothing is sent.
const void* unless_empty(const Operand& operand) {
  return operand.array && operand.array.bytes() != 0 ? operand.address() : nullptr;
}

nb::object all_gather_v(Communicator& self, const Mode& mode, Object x, Object out, Object counts,
                        Object displs) {
  if (!displs.is_none() && (counts.is_none() || out.is_none()))
    raise(PyExc_TypeError, "displs needs both out and counts");
  if (counts.is_none()) {
    if (!mode.blocks())
      raise(PyExc_TypeError,
            "without counts the ranks must first exchange their lengths, so it takes no async_op "
            "or stream");
    Pair pair = out.is_none() ? Pair{{input(x), {}}} : uneven_pair(input(x), out);
    const nb::list lengths = exchange_lengths(self, mode, pair);
    return all_gather_v(self, mode, x, pair.out().array.object, lengths, displs);
  }
  Pair pair = gathering_pair(self, x, out, counts);
  const Moving how(pair.x(), mode);
  Blocks blocks(pair.out(), {counts, "counts"}, {displs, "displs"}, self.size, how.units);
  blocks.check_own(pair.x(), self.rank);
  const bool is_in_place =
      is_block_of(pair.x(), pair.out(), blocks.offset_of(self.rank, *pair.x().array.element));
  check_apart(pair.x(), pair.out(), is_in_place);
  pair.x().must_stage = is_in_place && !backend().gathers_uneven_in_place;
  const size_t offset = blocks.take_lone_offset(how.type, self.size);
  return submit(self, pair.both, result_of(pair.out()), mode,
                [=](const Operand* at, HcclComm comm, aclrtStream on) {
                  BlockAddresses(how, at).launch(the_library.HcclAllGatherV, comm, on,
                                                 how.count != 0 ? at[0].address() : nullptr,
                                                 how.count, at[1].address() + offset,
                                                 blocks.counts(), blocks.displs(), how.type);
                });
}

nb::object reduce_scatter_v(Communicator& self, const Mode& mode, Object x, Object out,
                            Object counts, Object op, Object displs) {
  Pair pair = uneven_pair(input(x), out);
  check_apart(pair.x(), pair.out(), false);
  const Reducing how(op, pair.both, self.size, mode);
  Blocks blocks(pair.x(), {counts, "counts"}, {displs, "displs"}, self.size, how.units);
  blocks.check_own(pair.out(), self.rank);
  const size_t offset = blocks.take_lone_offset(how.type, self.size);
  return submit(self, pair.both, out, mode, [=](const Operand* at, HcclComm comm, aclrtStream on) {
    how.launch(the_library.HcclReduceScatterV, comm, on, at[0].address() + offset, blocks.counts(),
               blocks.displs(), at[1].address(), at[1].array.count * how.units, how.type, how.op);
  });
}

nb::object submit_exchange(Communicator& self, Pair& pair, Object result, const Mode& mode,
                           const Moving& how, const Blocks& sent, const Blocks& received) {
  return submit(
      self, pair.both, result, mode, [=](const Operand* at, HcclComm comm, aclrtStream on) {
        BlockAddresses(how, at).launch(the_library.HcclAlltoAllV, comm, on, unless_empty(at[0]),
                                       sent.counts(), sent.displs(), how.type, unless_empty(at[1]),
                                       received.counts(), received.displs(), how.type);
      });
}

nb::object all_to_all_v(Communicator& self, const Mode& mode, Object x, Object out,
                        Object send_counts, Object recv_counts, Object send_displs,
                        Object recv_displs) {
  Pair pair = uneven_pair(input(x), out);
  check_apart(pair.x(), pair.out(), false);
  const Moving how(pair.x(), mode);
  const Blocks sent(pair.x(), {send_counts, "send_counts"}, {send_displs, "send_displs"}, self.size,
                    how.units);
  const Blocks received(pair.out(), {recv_counts, "recv_counts"}, {recv_displs, "recv_displs"},
                        self.size, how.units);
  if (sent.counts()[self.rank] != received.counts()[self.rank]) {
    raise(PyExc_ValueError, "send_counts[", self.rank, "] and recv_counts[", self.rank,
          "] must be equal: both are what this rank sends itself");
  }
  return submit_exchange(self, pair, result_of(pair.out()), mode, how, sent, received);
}

nb::object all_to_all_vc(Communicator& self, const Mode& mode, Object x, Object out,
                         Object matrix) {
  Pair pair = uneven_pair(input(x), out);
  check_apart(pair.x(), pair.out(), false);
  const Moving how(pair.x(), mode);
  const size_t size = self.size;
  Counts counts(matrix, "matrix", size, Counts::Shape::kMatrix);
  check_total(pair.x(), "this rank's row of matrix", counts.data() + self.rank * size, size, 1);
  check_total(pair.out(), "this rank's column of matrix", counts.data() + self.rank, size, size);
  for (size_t i = 0; i < size * size; ++i) counts[i] *= how.units;
  return submit(
      self, pair.both, out, mode,
      [how, counts = std::move(counts)](const Operand* at, HcclComm comm, aclrtStream on) {
        how.launch(the_library.HcclAlltoAllVC, comm, on, unless_empty(at[0]), counts.data(),
                   how.type, unless_empty(at[1]), how.type);
      });
}

constexpr uint32_t kElementsAndRoot = HCCL4PY_SHOW_ELEMENTS | HCCL4PY_SHOW_ROOT;
const Method kGather("gather", "", kElementsAndRoot);
const Method kGatherV("gather_v", "", kElementsAndRoot);
const Method kScatterV("scatter_v", "", kElementsAndRoot);

// HCCL has no gather, nor an uneven scatter. Each is an all-to-all between every rank's `own` array
// and the root's `whole` one, and so is compared across the ranks like any collective.
struct Rooted {
  const Method& method;
  uint32_t root;
  bool gathers;

  Operand& own(Pair& pair) const { return gathers ? pair.x() : pair.out(); }
  Operand& whole(Pair& pair) const { return gathers ? pair.out() : pair.x(); }

  // `blocks` are those of the whole array, and are empty off the root.
  nb::object submit(Communicator& self, Pair& pair, Blocks blocks, const Mode& mode) const {
    Moving how(own(pair), mode);
    how.belongs_to(method, root);
    Blocks single = Blocks::only(root, how.count, self.size);
    const nb::object result = nb::borrow(result_of(pair.out()));
    const bool is_in_place =
        whole(pair).array &&
        is_block_of(own(pair), whole(pair), blocks.offset_of(root, *own(pair).array.element));
    check_apart(pair.x(), pair.out(), is_in_place);
    if (is_in_place && !is_staged(whole(pair))) {
      single.skip(root);
      blocks.skip(root);
      own(pair) = {};
      // If the queue stages the whole array, the root's own block must be copied in too.
      whole(pair).is_read = true;
    }
    return submit_exchange(self, pair, result, mode, how, gathers ? single : blocks,
                           gathers ? blocks : single);
  }

  nb::object submit_counted(Communicator& self, Pair& pair, Object counts, const Mode& mode) const {
    const size_t units = own(pair).array.element->moved_units;
    if (root == self.rank) {
      const Blocks blocks(whole(pair), {counts, "counts"}, {nb::none(), ""}, self.size, units);
      blocks.check_own(own(pair), root);
      return submit(self, pair, blocks, mode);
    }
    if (!counts.is_none())
      check_entry(own(pair), "counts", self.rank, Counts(counts, "counts", self.size)[self.rank]);
    return submit(self, pair, Blocks::only(root, 0, self.size), mode);
  }
};

nb::object gather(Communicator& self, const Mode& mode, Object x, Object out, Object root) {
  const Rooted call{kGather, to_member(root, "root", self.size), true};
  if (is_number(x) && !is_numpy_scalar(x)) [[unlikely]] {
    check_number_call(out, mode);
    return gather_number(self, mode, x, call.root);
  }
  const bool is_root = call.root == self.rank;
  check_no_gradient(out, "out");
  Pair pair = is_root ? scaled_pair(self, x, out, self.size, 1) : Pair{{input(x), {}}};
  const Array& own = pair.x().array;
  return call.submit(self, pair,
                     Blocks::equal(is_root ? own.count : 0, self.size, own.element->moved_units),
                     mode);
}

nb::object gather_v(Communicator& self, const Mode& mode, Object x, Object out, Object counts,
                    Object root) {
  const Rooted call{kGatherV, to_member(root, "root", self.size), true};
  check_no_gradient(out, "out");
  Pair pair = call.root == self.rank ? gathering_pair(self, x, out, counts) : Pair{{input(x), {}}};
  return call.submit_counted(self, pair, counts, mode);
}

nb::object scatter_v(Communicator& self, const Mode& mode, Object x, Object out, Object counts,
                     Object root) {
  const Rooted call{kScatterV, to_member(root, "root", self.size), false};
  check_no_gradient(x, "x");
  Pair pair = call.root == self.rank ? uneven_pair(input(x), out) : Pair{{Operand(), output(out)}};
  return call.submit_counted(self, pair, counts, mode);
}

}  // namespace

void bind_uneven_collectives(nb::handle type) {
  bind_method<all_gather_v>(
      type, "all_gather_v", "x, out=None, counts=None, *, displs=None",
      "Return every rank's `x`, of any length, joined in rank order along the first axis.\n\n"
      "Rank i gives counts[i] elements. With no `counts`, the ranks first exchange their lengths, "
      "so the\n"
      "call must block. The blocks are packed, and fill `out`, unless `displs` places them. `x` "
      "may be\n"
      "this rank's block of `out`.");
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
  bind_method<gather_v>(
      type, "gather_v", "x, out, counts, *, root=0",
      "Fill `out` on `root` with counts[i] elements from each rank i, and return it; None "
      "elsewhere.\n\n"
      "The blocks are packed. `out` and `counts` may be None off the root; on it, None for `out`\n"
      "makes a new array.");
  bind_method<scatter_v>(
      type, "scatter_v", "x, out, counts, *, root=0",
      "Fill `out` on each rank i with its counts[i] elements of the root's `x`, and return it.\n\n"
      "The blocks are packed. `x` and `counts` may be None off the root.");
}

}  // namespace hccl4py
