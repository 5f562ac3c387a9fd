#include <bit>

#include "abi/arguments.h"
#include "abi/launch.h"
#include "abi/resources.h"
#include "flat/flat.h"

namespace hccl4py::flat {
namespace {

using Object = nb::handle;

// One call of an operator. The communicator and the stream are converted first.
template <class Prototype>
class OperatorCall {
 public:
  OperatorCall(const Function<Prototype>& function, Object comm, Object stream)
      : function_(function),
        comm_(to_comm(comm, function.name)),
        stream_(to_address(stream, "stream")) {
    if (stream_ == nullptr) [[unlikely]] {
      throw Failure{HCCL_E_PTR, function.name,
                    "stream is null, and HCCL has no default stream; make one with "
                    "hccl4py.acl.create_stream()"};
    }
  }

  template <class... Arguments>
  nb::object operator()(Arguments... arguments) const {
    if (Monitor::of(comm_) && (OpenGroup::current() != nullptr || is_being_captured(stream_)))
        [[unlikely]]
      Monitor::stop(comm_, "it cannot follow calls in a group or a captured graph");
    {
      const WithoutGil released;
      launch(function_, comm_, stream_, arguments...);
    }
    if (OpenGroup* const group = OpenGroup::current()) [[unlikely]]
      group->streams.insert(stream_);
    return nb::borrow(hooks.success);
  }

  size_t ranks() {
    if (ranks_ == 0) {
      require(function_);
      const HcclResult code = the_library.HcclGetRankSize(comm_, &ranks_);
      check(the_library.HcclGetRankSize, code);
    }
    return ranks_;
  }

 private:
  const Function<Prototype>& function_;
  HcclComm comm_;
  aclrtStream stream_;
  uint32_t ranks_ = 0;
};

// Counts or displacements: read and checked, unless they are an address already.
class CountsArgument {
 public:
  template <class Prototype>
  CountsArgument(OperatorCall<Prototype>& call, Object object, const char* name,
                 Counts::Shape shape = Counts::Shape::kList) {
    if (is_address(object)) {
      pointer_ = to_address(object, name);
      return;
    }
    const Counts& counts = counts_.emplace(object, name, call.ranks(), shape);
    OpenGroup* const group = OpenGroup::current();
    pointer_ = (group != nullptr ? group->keep(counts) : counts).data();
  }
  const void* get() const { return pointer_; }

 private:
  std::optional<Counts> counts_;
  const void* pointer_;
};

nb::object all_reduce(Object comm, Object send, Object recv, Object count, Object type, Object op,
                      Object stream) {
  return OperatorCall(library().HcclAllReduce, comm, stream)(
      to_address(send, "send_data"), to_address(recv, "recv_data"), to_count(count, "count"),
      to_data_type(type), to_reduce_op(op));
}

nb::object reduce(Object comm, Object send, Object recv, Object count, Object type, Object op,
                  Object root, Object stream) {
  return OperatorCall(library().HcclReduce, comm, stream)(
      to_address(send, "send_data"), to_address(recv, "recv_data"), to_count(count, "count"),
      to_data_type(type), to_reduce_op(op), to_rank(root, "root"));
}

nb::object broadcast(Object comm, Object buffer, Object count, Object type, Object root,
                     Object stream) {
  return OperatorCall(library().HcclBroadcast, comm, stream)(
      to_address(buffer, "buf"), to_count(count, "count"), to_data_type(type),
      to_rank(root, "root"));
}

nb::object all_gather(Object comm, Object send, Object recv, Object count, Object type,
                      Object stream) {
  return OperatorCall(library().HcclAllGather, comm, stream)(
      to_address(send, "send_data"), to_address(recv, "recv_data"), to_count(count, "send_count"),
      to_data_type(type));
}

nb::object all_gather_v(Object comm, Object send, Object count, Object recv, Object counts,
                        Object displs, Object type, Object stream) {
  OperatorCall call(library().HcclAllGatherV, comm, stream);
  const CountsArgument recv_counts(call, counts, "recv_counts");
  const CountsArgument recv_displs(call, displs, "recv_displs");
  return call(to_address(send, "send_data"), to_count(count, "send_count"),
              to_address(recv, "recv_data"), recv_counts.get(), recv_displs.get(),
              to_data_type(type));
}

nb::object scatter(Object comm, Object send, Object recv, Object count, Object type, Object root,
                   Object stream) {
  return OperatorCall(library().HcclScatter, comm, stream)(
      to_address(send, "send_data"), to_address(recv, "recv_data"), to_count(count, "recv_count"),
      to_data_type(type), to_rank(root, "root"));
}

nb::object reduce_scatter(Object comm, Object send, Object recv, Object count, Object type,
                          Object op, Object stream) {
  return OperatorCall(library().HcclReduceScatter, comm, stream)(
      to_address(send, "send_data"), to_address(recv, "recv_data"), to_count(count, "recv_count"),
      to_data_type(type), to_reduce_op(op));
}

nb::object reduce_scatter_v(Object comm, Object send, Object counts, Object displs, Object recv,
                            Object count, Object type, Object op, Object stream) {
  OperatorCall call(library().HcclReduceScatterV, comm, stream);
  const CountsArgument send_counts(call, counts, "send_counts");
  const CountsArgument send_displs(call, displs, "send_displs");
  return call(to_address(send, "send_data"), send_counts.get(), send_displs.get(),
              to_address(recv, "recv_data"), to_count(count, "recv_count"), to_data_type(type),
              to_reduce_op(op));
}

nb::object all_to_all(Object comm, Object send, Object send_count, Object send_type, Object recv,
                      Object recv_count, Object recv_type, Object stream) {
  return OperatorCall(library().HcclAlltoAll, comm, stream)(
      to_address(send, "send_data"), to_count(send_count, "send_count"),
      to_data_type(send_type, "send_type"), to_address(recv, "recv_data"),
      to_count(recv_count, "recv_count"), to_data_type(recv_type, "recv_type"));
}

nb::object all_to_all_v(Object comm, Object send, Object send_counts, Object send_displs,
                        Object send_type, Object recv, Object recv_counts, Object recv_displs,
                        Object recv_type, Object stream) {
  OperatorCall call(library().HcclAlltoAllV, comm, stream);
  const CountsArgument sent(call, send_counts, "send_counts");
  const CountsArgument sent_at(call, send_displs, "send_displs");
  const CountsArgument received(call, recv_counts, "recv_counts");
  const CountsArgument received_at(call, recv_displs, "recv_displs");
  return call(to_address(send, "send_data"), sent.get(), sent_at.get(),
              to_data_type(send_type, "send_type"), to_address(recv, "recv_data"), received.get(),
              received_at.get(), to_data_type(recv_type, "recv_type"));
}

nb::object all_to_all_vc(Object comm, Object send, Object matrix, Object send_type, Object recv,
                         Object recv_type, Object stream) {
  OperatorCall call(library().HcclAlltoAllVC, comm, stream);
  const CountsArgument counts(call, matrix, "send_count_matrix", Counts::Shape::kMatrix);
  return call(to_address(send, "send_data"), counts.get(), to_data_type(send_type, "send_type"),
              to_address(recv, "recv_data"), to_data_type(recv_type, "recv_type"));
}

nb::object send(Object comm, Object buffer, Object count, Object type, Object peer, Object stream) {
  return OperatorCall(library().HcclSend, comm, stream)(
      to_address(buffer, "send_data"), to_count(count, "count"), to_data_type(type),
      to_rank(peer, "dest_rank"));
}

nb::object recv(Object comm, Object buffer, Object count, Object type, Object peer, Object stream) {
  return OperatorCall(library().HcclRecv, comm, stream)(
      to_address(buffer, "recv_data"), to_count(count, "count"), to_data_type(type),
      to_rank(peer, "src_rank"));
}

nb::handle item_type;

nb::object batch_send_recv(Object comm, Object items, Object stream) {
  const OperatorCall call(library().HcclBatchSendRecv, comm, stream);
  const nb::object sequence =
      steal_or_raise(PySequence_Fast(items.ptr(), "items must be a sequence of HcclSendRecvItem"));
  const auto length = static_cast<size_t>(PySequence_Fast_GET_SIZE(sequence.ptr()));
  std::vector<HcclSendRecvItem> copies;
  copies.reserve(length + 1);  // Even an empty batch needs a pointer.
  for (size_t i = 0; i < length; ++i) {
    const Object item = PySequence_Fast_GET_ITEM(sequence.ptr(), i);
    if (!item.type().is(item_type))
      raise(PyExc_TypeError, "items[", i, "] must be an HcclSendRecvItem, not ",
            type_name_of(item));
    checked(copies.emplace_back(*nb::inst_ptr<HcclSendRecvItem>(item)).dataType);
  }
  return call(copies.data(), static_cast<uint32_t>(length));
}

nb::object barrier(Object comm, Object stream) {
  return OperatorCall(library().HcclBarrier, comm, stream)();
}

template <auto Member>
void bind_item_field(nb::class_<HcclSendRecvItem>& type, const char* name, const char* doc) {
  using Value = std::remove_reference_t<decltype(HcclSendRecvItem().*Member)>;
  using Number = std::conditional_t<sizeof(Value) == 4, uint32_t, uint64_t>;
  type.def_prop_rw(
      name, [](const HcclSendRecvItem& item) { return std::bit_cast<Number>(item.*Member); },
      [name](HcclSendRecvItem& item, Object value) {
        if constexpr (std::is_pointer_v<Value>) {
          item.*Member = to_address(value, name);
        } else {
          item.*Member = static_cast<Value>(to_unsigned<Number>(value, name));
        }
      },
      nb::for_setter(any("value")), doc);
}

void bind_item(nb::module_& module) {
  nb::class_<HcclSendRecvItem> type(
      module, "HcclSendRecvItem", nb::is_final(),
      "One send or receive of batch_send_recv: `count` elements at the address `buf`.");
  item_type = type;
  type.def(
          "__init__",
          [](HcclSendRecvItem* self, const nb::args& positional, const nb::kwargs& keywords) {
            static const auto& parameter_list = *new ParameterList(
                "HcclSendRecvItem", "send_recv_type, buf, count, data_type, remote_rank");
            const std::vector<Object> given = match(parameter_list, positional, keywords);
            *self = {
                static_cast<HcclSendRecvType>(to_unsigned<uint32_t>(given[0], "send_recv_type")),
                to_address(given[1], "buf"), to_count(given[2], "count"),
                static_cast<HcclDataType>(to_unsigned<uint32_t>(given[3], "data_type")),
                to_rank(given[4], "remote_rank")};
          },
          nb::sig("def __init__(self, send_recv_type, buf, count, data_type, remote_rank) -> None"))
      .def("__repr__", [](Object self) {
        return nb::str(
                   "HcclSendRecvItem({0.send_recv_type}, {0.buf:#x}, {0.count}, {0.data_type}, "
                   "{0.remote_rank})")
            .format(self);
      });
  bind_item_field<&HcclSendRecvItem::sendRecvType>(type, "send_recv_type",
                                                   "HCCL_SEND or HCCL_RECV.");
  bind_item_field<&HcclSendRecvItem::buf>(type, "buf", "The address of the data.");
  bind_item_field<&HcclSendRecvItem::count>(type, "count", "In elements.");
  bind_item_field<&HcclSendRecvItem::dataType>(type, "data_type", "An HcclDataType.");
  bind_item_field<&HcclSendRecvItem::remoteRank>(type, "remote_rank",
                                                 "The peer, which may be this rank.");
}

template <auto Function>
void bind_operator(nb::module_& module, const char* name, const std::string& parameters,
                   const std::string& summary) {
  const std::string doc =
      summary +
      "\n\nReturns HCCL_SUCCESS once the work is queued on the stream. Raises HcclError if the "
      "library\n"
      "refuses it, and TypeError, ValueError or OverflowError for an argument that C cannot hold.";
  define<Function>(module, name,
                   "hccl_comm, " + parameters + (parameters.empty() ? "" : ", ") + "stream", doc);
}

}  // namespace

void bind_operators(nb::module_& module) {
  bind_item(module);
  bind_operator<all_reduce>(
      module, "all_reduce", "send_data, recv_data, count, data_type, reduce_op",
      "Reduce `count` elements across the ranks, onto every rank (HcclAllReduce).\nThe "
      "buffers may be the same.");
  bind_operator<reduce>(
      module, "reduce", "send_data, recv_data, count, data_type, reduce_op, root",
      "Reduce `count` elements across the ranks, onto `root` (HcclReduce).\nThe buffers "
      "may be the same; `recv_data` must not be null on any rank.");
  bind_operator<broadcast>(module, "broadcast", "buf, count, data_type, root",
                           "Copy `count` elements from `root` to every rank (HcclBroadcast).");
  bind_operator<all_gather>(
      module, "all_gather", "send_data, recv_data, send_count, data_type",
      "Give every rank every rank's `send_count` elements (HcclAllGather).\n`recv_data` "
      "holds nranks * send_count; `send_data` may be this rank's block of it.");
  bind_operator<all_gather_v>(
      module, "all_gather_v",
      "send_data, send_count, recv_data, recv_counts, recv_displs, data_type",
      "Put rank i's recv_counts[i] elements at recv_displs[i] on every rank "
      "(HcclAllGatherV).\n`send_count` is this rank's entry in `recv_counts`.");
  bind_operator<scatter>(
      module, "scatter", "send_data, recv_data, recv_count, data_type, root",
      "Give each rank its `recv_count` elements of the root's data (HcclScatter).\n`send_data` "
      "holds nranks * recv_count on the root, and may be null elsewhere.");
  bind_operator<reduce_scatter>(
      module, "reduce_scatter", "send_data, recv_data, recv_count, data_type, reduce_op",
      "Reduce, and give each rank its `recv_count` elements (HcclReduceScatter).\n`send_data` "
      "holds nranks * recv_count; `recv_data` may be this rank's block of it.");
  bind_operator<reduce_scatter_v>(
      module, "reduce_scatter_v",
      "send_data, send_counts, send_displs, recv_data, recv_count, data_type, reduce_op",
      "Reduce, and give rank i the send_counts[i] elements at send_displs[i] "
      "(HcclReduceScatterV).\n`recv_count` is this rank's entry in `send_counts`.");
  bind_operator<all_to_all>(
      module, "all_to_all", "send_data, send_count, send_type, recv_data, recv_count, recv_type",
      "Exchange `send_count` elements with each rank (HcclAlltoAll).\nEach buffer holds "
      "nranks * send_count. The counts and types must be equal, the buffers distinct.");
  bind_operator<all_to_all_v>(
      module, "all_to_all_v",
      "send_data, send_counts, send_displs, send_type, recv_data, recv_counts, recv_displs, "
      "recv_type",
      "Send rank i the send_counts[i] elements at send_displs[i], and receive likewise "
      "(HcclAlltoAllV).");
  bind_operator<all_to_all_vc>(
      module, "all_to_all_vc", "send_data, send_count_matrix, send_type, recv_data, recv_type",
      "Exchange packed blocks: rank i sends matrix[i][j] elements to rank j "
      "(HcclAlltoAllVC).\nEvery rank passes the whole matrix, nested or flat.");
  bind_operator<send>(
      module, "send", "send_data, count, data_type, dest_rank",
      "Send `count` elements to another rank (HcclSend). The stream waits for the matching recv.");
  bind_operator<recv>(module, "recv", "recv_data, count, data_type, src_rank",
                      "Receive exactly `count` elements from another rank (HcclRecv).");
  bind_operator<batch_send_recv>(
      module, "batch_send_recv", "items",
      "Run a sequence of HcclSendRecvItem together, so that their order cannot deadlock "
      "(HcclBatchSendRecv).");
  bind_operator<barrier>(module, "barrier", "",
                         "Hold the stream until every rank has reached its barrier (HcclBarrier).");
}

}  // namespace hccl4py::flat
