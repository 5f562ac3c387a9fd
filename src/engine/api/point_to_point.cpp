// The entry points of send, receive, and batches of them.
#include <hccl/hccl.h>

#include "api/submission.h"

using namespace hccl4py::engine;

static_assert(HCCL4PY_ANY_SOURCE == kNoRank);

namespace {

struct Names {
  const char* buffer;
  const char* count;
  const char* type;
  const char* peer;
};

Transfer make_transfer(Submission& submission, Operator kind, const Names& names, void* buffer,
                       uint64_t count, HcclDataType type, Rank peer, size_t item = 0) {
  Transfer transfer{make_signature(kind, count, type, HCCL_REDUCE_SUM, peer, item)};
  if (submission.is_twin()) transfer.signature.tag = 0;  // A chip has no tags.
  if (count != 0) {
    required(buffer, names.buffer);
    Submission::check_count(names.count, count);
    transfer.bytes = count * submission.check_type(type, HCCL_REDUCE_SUM, names.type);
  }
  if (!transfer.is_from_any() || !submission.selects_by_tag() || submission.size() == 1) {
    submission.check_rank(names.peer, peer);
  } else if (call_descriptions != nullptr) {
    transfer.source = call_descriptions[item].source;
  }
  if (kind == Operator::kSend) {
    transfer.send = submission.input(names.buffer, buffer, transfer.bytes, 1);
  } else {
    transfer.recv = submission.output(names.buffer, buffer, transfer.bytes, 1);
  }
  return transfer;
}

// Each send to oneself becomes a copy into the receive that has the same place in the order.
void pair_own_transfers(std::vector<Transfer>& transfers, const Topology& layout) {
  const Rank self = layout.rank();
  std::vector<Transfer*> sends;
  std::vector<const Transfer*> receives;
  for (Transfer& transfer : transfers) {
    if (transfer.peer() != self) continue;
    if (transfer.is_send()) {
      sends.push_back(&transfer);
    } else {
      receives.push_back(&transfer);
    }
  }
  if (sends.size() != receives.size()) {
    fail(HCCL_E_PARA, "items has ", sends.size(), " sends to this rank itself, but ",
         receives.size(), " receives from it");
  }
  for (size_t i = 0; i < sends.size(); ++i) {
    sends[i]->check_against(layout, receives[i]->signature.header());
    sends[i]->recv = receives[i]->recv;
  }
  std::erase_if(transfers, [&](const Transfer& transfer) {
    return transfer.peer() == self && !transfer.is_send();
  });
}

void queue_single(Operator kind, const Names& names, void* buffer, uint64_t count,
                  HcclDataType type, Rank peer, HcclComm comm, aclrtStream stream) {
  // Huawei's library accepts any empty transfer. Here an empty transfer with a valid peer must
  // still be matched.
  if (count == 0 && (comm == nullptr || stream == nullptr)) return;
  Submission submission(kind, comm, stream);
  const bool may_match =
      peer != submission.rank() && (peer < submission.size() || submission.selects_by_tag());
  if (count == 0 && !may_match) return;
  const Transfer transfer = make_transfer(submission, kind, names, buffer, count, type, peer);
  if (peer != submission.rank()) return submission.queue({&transfer, 1});
  // Atlas A2 and A3 make a group's transfers one batch.
  if (Group::open() == nullptr || rehearsed_chip() == Chip::k950) {
    fail(chip_profile().send_to_self, names.peer, " is ", peer,
         ", this rank itself; only batch_send_recv can send to oneself, or a group except on "
         "Ascend 950");
  }
  if (const std::optional<Transfer> counterpart = submission.match(transfer)) {
    std::vector both{*counterpart, transfer};
    pair_own_transfers(both, submission.layout());
    submission.queue(both);
  }
}

}  // namespace

HcclResult HcclSend(void* sendBuf, uint64_t count, HcclDataType dataType, uint32_t destRank,
                    HcclComm comm, aclrtStream stream) {
  return hccl_call([&] {
    queue_single(Operator::kSend, {"send_data", "count", "data_type", "dest_rank"}, sendBuf, count,
                 dataType, destRank, comm, stream);
  });
}

HcclResult HcclRecv(void* recvBuf, uint64_t count, HcclDataType dataType, uint32_t srcRank,
                    HcclComm comm, aclrtStream stream) {
  return hccl_call([&] {
    queue_single(Operator::kRecv, {"recv_data", "count", "data_type", "src_rank"}, recvBuf, count,
                 dataType, srcRank, comm, stream);
  });
}

HcclResult HcclBatchSendRecv(HcclSendRecvItem* sendRecvInfo, uint32_t itemNum, HcclComm comm,
                             aclrtStream stream) {
  return hccl_call([&] {
    if (itemNum == 0 && !chip_profile().checks_empty_items) return;
    Submission submission(Operator::kBatchSendRecv, comm, stream);
    std::vector<Transfer> transfers;
    for (const HcclSendRecvItem& item : std::span(required(sendRecvInfo, "items"), itemNum)) {
      try {
        if (item.count != 0 || chip_profile().checks_empty_items) required(item.buf, "buf");
        if (item.sendRecvType > HCCL_RECV) {
          fail(HCCL_E_PARA, "send_recv_type is ", static_cast<int>(item.sendRecvType),
               ", but must be HCCL_SEND or HCCL_RECV");
        }
        transfers.push_back(make_transfer(
            submission, item.sendRecvType == HCCL_SEND ? Operator::kSend : Operator::kRecv,
            {"buf", "count", "data_type", "remote_rank"}, item.buf, item.count, item.dataType,
            item.remoteRank, transfers.size()));
      } catch (const Error& error) {
        fail(error.result(), "items[", transfers.size(), "].", error.what());
      }
    }
    rehearsal::check_batch(transfers, submission.size());
    pair_own_transfers(transfers, submission.layout());
    if (!transfers.empty()) submission.queue(transfers);
  });
}
