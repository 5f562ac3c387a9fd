// Communicator's sends and receives.
#include "comm/methods.h"
#include "comm/objects.h"

namespace hccl4py {
namespace {

using Object = nb::handle;

// One send or receive, without its buffer, which is the launch's operand.
struct Item {
  Item(const Mode& mode, const Operand& operand, uint32_t other, Object tag)
      : direction(operand.is_written ? HCCL_RECV : HCCL_SEND), peer(other), how(operand, mode) {
    if (tag) how.description.tag = to_unsigned<uint32_t>(tag, "tag");
  }

  LaneId lane(const Communicator& self) const {
    return lane_for(direction, peer, self.selects_by_tag ? how.description.tag : 0);
  }
  void operator()(const Operand* at, HcclComm comm, aclrtStream on) const {
    how.launch(direction == HCCL_SEND ? the_library.HcclSend : the_library.HcclRecv, comm, on,
               at[0].address(), how.count, how.type, peer);
  }

  HcclSendRecvType direction;
  uint32_t peer;
  Moving how;
};

auto batch_launch(std::vector<Item> batch) {
  return [batch = std::move(batch)](const Operand* at, HcclComm comm, aclrtStream on) {
    std::vector<HcclSendRecvItem> items;
    std::vector<Hccl4pyCallDescription> descriptions;
    items.reserve(batch.size());
    descriptions.reserve(batch.size());
    for (const auto& [direction, peer, how] : batch) {
      // HCCL wants a pointer even for an empty item.
      void* const buffer = how.count != 0 ? static_cast<void*>(at[items.size()].address()) : &items;
      items.push_back({direction, buffer, how.count, how.type, peer});
      descriptions.push_back(how.description);
    }
    if (items.empty()) return;
    Described::launch_described(descriptions.data(), the_library.HcclBatchSendRecv, comm, on,
                                items.data(), static_cast<uint32_t>(items.size()));
  };
}

uint32_t to_peer(const Communicator& self, Object given) {
  const uint32_t peer = to_member(given, "peer", self.size);
  if (peer == self.rank)
    raise(PyExc_ValueError, "peer is ", peer,
          ", this rank itself; only batch_send_recv can send to oneself");
  return peer;
}

template <HcclSendRecvType Direction>
nb::object transfer(Communicator& self, const Mode& mode, Object array, Object peer, Object tag) {
  if (is_several(array)) [[unlikely]] {
    return transfer_list(self, array, Direction, to_peer(self, peer),
                         to_unsigned<uint32_t>(tag, "tag"), mode);
  }
  Operand operand = Direction == HCCL_SEND ? input(array) : output(array);
  const Item item(mode, operand, to_peer(self, peer), tag);
  return self.queue.submit(item.lane(self), {&operand, 1},
                           operand.is_written ? result_of(operand) : nb::none(), mode, item);
}

// Once the lane's earlier calls have finished, receives a new bytearray for each 64-bit size in
// parts[index], and appends the bytearrays to `parts`. An empty part needs no transfer.
Call recv_listed(Communicator& self, const Item& item, const nb::list& parts, size_t index) {
  const auto prepare = [parts = parts, index](std::vector<Operand>& operands) mutable {
    const Buffer table = Buffer::get(nb::object(parts[index]), PyBUF_SIMPLE);
    for (const size_t size :
         std::span(static_cast<const size_t*>(table->buf), table.bytes() / sizeof(size_t))) {
      try {
        const nb::object part = empty_bytes(size);
        parts.append(part);
        if (size != 0) operands.push_back(output(part));
      } catch (const nb::python_error&) {
        throw Failure{HCCL_E_MEMORY, "",
                      concat("there is no memory for an object of ", size, " bytes")};
      }
    }
    operands.emplace_back();  // Marks the end of the operands.
  };
  const auto launch = [item](const Operand* at, HcclComm comm, aclrtStream on) {
    Item sized = item;
    for (const Operand* part = at; part->array; ++part) {
      sized.how.count = part->array.count;
      try {
        sized(part, comm, on);
      } catch (const Failure& refusal) {
        if (part == at) throw;
        throw PartialRefusal(refusal);
      }
    }
  };
  return {item.lane(self), {}, launch, prepare};
}

// An object's parts; see objects.h. `out` begins with the sizes from its frame.
nb::object recv_parts(Communicator& self, const Mode& mode, Object out, Object peer) {
  const Item item(mode, output(nb::bytearray()), to_peer(self, peer), {});
  const auto parts = nb::cast<nb::list>(out);
  std::array calls{recv_listed(self, item, parts, 0), recv_listed(self, item, parts, 1)};
  return self.queue.submit(calls, parts, mode);
}

nb::object recv_from_any(Communicator& self, const Mode& mode, Object out, Object source,
                         Object tag) {
  std::array operands{output(out), Operand(source, "source", Role::kOutput)};
  if (operands[1].array.bytes() != sizeof(uint32_t))
    raise(PyExc_ValueError, "source must be an array of one 32-bit integer");
  const Item item(mode, operands[0], HCCL4PY_ANY_SOURCE, tag);
  return self.queue.submit(item.lane(self), operands, out, mode,
                           [item](const Operand* at, HcclComm comm, aclrtStream on) {
                             Item reporting = item;
                             reporting.how.description.source =
                                 reinterpret_cast<uint32_t*>(at[1].address());
                             reporting(at, comm, on);
                           });
}

// A call for each item, in its own lane, so that no item holds up a later send or receive.
nb::object submit_apart(Communicator& self, Operands operands, std::span<const Item> items,
                        Object result, const Mode& mode) {
  std::vector<Operand> own_operands;
  std::vector<Item> own_items;
  std::vector<Call> calls;
  for (size_t i = 0; i < items.size(); ++i) {
    if (items[i].peer == self.rank) {
      own_operands.push_back(std::move(operands[i]));
      own_items.push_back(items[i]);
    } else {
      calls.push_back({items[i].lane(self), operands.subspan(i, 1), items[i]});
    }
  }
  // Transfers to this rank itself go first, because the library refuses them unless they pair up.
  if (!own_items.empty())
    calls.insert(calls.begin(),
                 {LaneId::kToSelf, own_operands, batch_launch(std::move(own_items))});
  return self.queue.submit(calls, result, mode);
}

nb::object batch_send_recv(Communicator& self, const Mode& mode, Object sends, Object recvs) {
  std::vector<Operand> operands;
  std::vector<Item> items;
  nb::list outputs;
  for (const bool is_send : {true, false}) {
    const char* const list = is_send ? "sends" : "recvs";
    const Object entries = is_send ? sends : recvs;
    if (!nb::isinstance<nb::iterable>(entries))
      raise(PyExc_TypeError, list, " must be a list of pairs (array, peer), not ",
            type_name_of(entries));
    for (const Object entry : entries) {
      if (!is_list(entry) || nb::len(entry) < 2 || nb::len(entry) > 3)
        raise(PyExc_TypeError, "each entry of ", list,
              " must be a pair (array, peer), or (array, peer, tag)");
      const nb::object array = entry[0];
      operands.emplace_back(array, is_send ? "an array in sends" : "an array in recvs",
                            is_send ? Role::kInput : Role::kOutput);
      items.emplace_back(mode, operands.back(), to_member(nb::object(entry[1]), "peer", self.size),
                         nb::len(entry) == 3 ? nb::object(entry[2]) : nb::object());
      if (!is_send) outputs.append(array);
    }
  }
  for_each_overlap(operands, true, [](Operand& /*a*/, Operand& /*b*/) {
    raise(PyExc_ValueError,
          "an array in recvs overlaps another array of the batch; give it memory of its own");
  });
  if (!self.queue.takes_whole_batch(operands, mode))
    return submit_apart(self, operands, items, outputs, mode);
  return self.queue.submit(LaneId::kBatches, operands, outputs, mode,
                           batch_launch(std::move(items)));
}

}  // namespace

void bind_point_to_point(nb::handle type) {
  bind_method<transfer<HCCL_SEND>>(
      type, "send", "x, peer, *, tag=0",
      "Send `x` to `peer`. It completes only once the peer's recv of the same size has begun.\n\n"
      "`x` may be a list of arrays. Transfers match in order. The host engine checks that their "
      "tags are equal.");
  bind_method<transfer<HCCL_RECV>>(
      type, "recv", "out, peer, *, tag=0",
      "Fill `out` from `peer`, who sends exactly that many elements, and return it.");
  bind_method<recv_parts>(type, "_recv_parts", "out, peer, *",
                          "Append an object's parts to the list `out`.");
  bind_method<recv_from_any>(type, "_recv_from_any", "out, source, *, tag=0",
                             "Fill `out` from any rank, and put that rank in `source`.");
  bind_method<batch_send_recv>(
      type, "batch_send_recv", "sends=(), recvs=(), *",
      "Run sends and receives together, so that their order cannot deadlock.\n\n"
      "Each entry is (array, peer) or (array, peer, tag), of the size of its partner. Returns the "
      "list of received arrays.");
}

}  // namespace hccl4py
