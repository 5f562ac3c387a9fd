// Communicator's sends and receives.
#include "comm/methods.h"

namespace hccl4py {
namespace {

using Object = nb::handle;

// The item's buffer is the launch's one operand.
auto single_launch(const HcclSendRecvItem& item) {
  return [item](const Operand* at, HcclComm comm, aclrtStream on) {
    launch(item.sendRecvType == HCCL_SEND ? the_library.HcclSend : the_library.HcclRecv, comm, on,
           at[0].address(), item.count, item.dataType, item.remoteRank);
  };
}

auto batch_launch(std::vector<HcclSendRecvItem> batch) {
  return [batch = std::move(batch)](const Operand* at, HcclComm comm, aclrtStream on) {
    std::vector<HcclSendRecvItem> items = batch;
    // HCCL wants a pointer even for an empty item.
    for (size_t i = 0; i < items.size(); ++i)
      items[i].buf = items[i].count != 0 ? static_cast<void*>(at[i].address()) : &items;
    if (!items.empty())
      launch(the_library.HcclBatchSendRecv, comm, on, items.data(),
             static_cast<uint32_t>(items.size()));
  };
}

HcclSendRecvItem item_for(const Communicator& self, const Operand& operand, Object peer) {
  const uint32_t rank = to_member(peer, "peer", self.size());
  const Moving how(operand);
  return {operand.is_written ? HCCL_RECV : HCCL_SEND, nullptr, how.count, how.type, rank};
}

nb::object transfer(Communicator& self, Operand operand, Object peer, Object result, Mode mode) {
  const HcclSendRecvItem item = item_for(self, operand, peer);
  if (item.remoteRank == self.rank())
    raise(PyExc_ValueError, "peer is ", item.remoteRank,
          ", this rank itself; only batch_send_recv can send to oneself");
  return self.submit(lane_for(item.sendRecvType, item.remoteRank), {&operand, 1}, result, mode,
                     single_launch(item));
}

nb::object send(Communicator& self, Object x, Object peer, Object async_op, Object stream) {
  return transfer(self, input(x), peer, nb::none(), {async_op, stream});
}

nb::object recv(Communicator& self, Object out, Object peer, Object async_op, Object stream) {
  return transfer(self, output(out), peer, out, {async_op, stream});
}

// A call for each item, in its own lane, so that none holds up a later send or receive.
nb::object submit_apart(Communicator& self, Operands operands,
                        std::span<const HcclSendRecvItem> items, Object result, Mode mode) {
  std::vector<Operand> own_operands;
  std::vector<HcclSendRecvItem> own_items;
  std::vector<Call> calls;
  for (size_t i = 0; i < items.size(); ++i) {
    if (items[i].remoteRank == self.rank()) {
      own_operands.push_back(std::move(operands[i]));
      own_items.push_back(items[i]);
    } else {
      calls.push_back({lane_for(items[i].sendRecvType, items[i].remoteRank), operands.subspan(i, 1),
                       single_launch(items[i])});
    }
  }
  // First, because the library refuses these unless they pair up.
  if (!own_items.empty())
    calls.insert(calls.begin(),
                 {LaneId::kToSelf, own_operands, batch_launch(std::move(own_items))});
  return self.submit(calls, result, mode);
}

nb::object batch_send_recv(Communicator& self, Object sends, Object recvs, Object async_op,
                           Object stream) {
  std::vector<Operand> operands;
  std::vector<HcclSendRecvItem> items;
  nb::list outputs;
  for (const bool is_send : {true, false}) {
    for (const Object entry : is_send ? sends : recvs) {
      if (!(nb::isinstance<nb::tuple>(entry) || nb::isinstance<nb::list>(entry)) ||
          nb::len(entry) != 2) {
        raise(PyExc_TypeError, "each entry of ", is_send ? "sends" : "recvs",
              " must be a pair (array, peer)");
      }
      const nb::object array = entry[0];
      operands.emplace_back(array, is_send ? "an array in sends" : "an array in recvs",
                            is_send ? Role::kInput : Role::kOutput);
      items.push_back(item_for(self, operands.back(), entry[1]));
      if (!is_send) outputs.append(array);
    }
  }
  check_all_apart(operands);
  const Mode mode{async_op, stream};
  if (!self.takes_whole_batch(operands, mode))
    return submit_apart(self, operands, items, outputs, mode);
  return self.submit(LaneId::kBatches, operands, outputs, mode, batch_launch(std::move(items)));
}

}  // namespace

void bind_point_to_point(nb::handle type) {
  bind_method<send>(
      type, "send", "x, peer, *",
      "Send `x` to `peer`. It completes only once the peer's recv of the same size has begun.");
  bind_method<recv>(type, "recv", "out, peer, *",
                    "Fill `out` from `peer`, who sends exactly that many elements, and return it.");
  bind_method<batch_send_recv>(
      type, "batch_send_recv", "sends=(), recvs=(), *",
      "Run sends and receives together, so that their order cannot deadlock.\n\n"
      "Each entry is (array, peer), of the size of its partner. Returns the list of "
      "received arrays.");
}

}  // namespace hccl4py
