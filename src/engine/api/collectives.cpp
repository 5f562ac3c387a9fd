// The entry points of the collective operators. Messages name the arguments as Python does.
#include <hccl/hccl.h>

#include "api/submission.h"

using namespace hccl4py::engine;

namespace {

// An operator whose buffers hold whole blocks of `count` elements.
struct Uniform {
  enum Extent : uint8_t { kUnused, kOneBlock, kBlockPerRank };
  struct Side {
    const char* name;
    const void* address;
    Extent on_root;
    Extent elsewhere;
  };

  Operator kind;
  Side send;
  Side recv;
  const char* count_name;
  uint64_t count;
  HcclDataType type;
  HcclReduceOp op = HCCL_REDUCE_SUM;
  Rank root = 0;
};

constexpr auto kUnused = Uniform::kUnused;
constexpr auto kOne = Uniform::kOneBlock;
constexpr auto kEach = Uniform::kBlockPerRank;

[[gnu::always_inline]] inline void queue_uniform(const Uniform& given, HcclComm comm,
                                                 aclrtStream stream) {
  // Huawei's library looks at nothing else in an empty call. Here an empty call is still compared
  // with the other ranks' calls, where there is a communicator to compare on.
  const bool needs_comm = given.kind == Operator::kScatter && comm == nullptr;
  if (given.count == 0 && (comm == nullptr || stream == nullptr) && !needs_comm) return;
  Submission submission(given.kind, comm, stream);
  Collective call;
  call.signature = make_signature(given.kind, given.count, given.type, given.op, given.root);
  if (given.count != 0) {
    const auto blocks_of = [&](const Uniform::Side& side) -> size_t {
      const Uniform::Extent extent =
          submission.rank() == given.root ? side.on_root : side.elsewhere;
      return extent == kEach ? submission.size() : static_cast<size_t>(extent);
    };
    if (blocks_of(given.send) != 0) required(given.send.address, given.send.name);
    if (given.kind == Operator::kScatter && !submission.is_twin())
      rehearsal::check_scatter_input(given.send.address);
    // HcclReduce wants a receive buffer even where it writes none.
    if (blocks_of(given.recv) != 0 || given.kind == Operator::kReduce)
      required(given.recv.address, given.recv.name);
    Submission::check_count(given.count_name, given.count);
    const size_t element = submission.check_type(given.type, given.op);
    submission.check_rank("root", given.root);
    call.block_bytes = given.count * element;
    call.send_bytes = blocks_of(given.send) * call.block_bytes;
    call.recv_bytes = blocks_of(given.recv) * call.block_bytes;
    call.send = submission.input(given.send.name, given.send.address, call.send_bytes, element);
    call.recv = submission.output(given.recv.name, given.recv.address, call.recv_bytes, element);
  }
  submission.queue(std::move(call));
}

uint32_t digest_of(const void* counts, size_t entries) {
  Digest digest;
  for (size_t i = 0; i < entries; ++i) digest.add(entry_of(counts, i));
  return static_cast<uint32_t>(digest.words[0]);
}

// A chip needs the displacements to be equal on all ranks too.
uint32_t digest_of(std::span<const Block> blocks, const void* counts) {
  rehearsal::check_displacements(blocks);
  Digest digest = Digest().add(digest_of(counts, blocks.size()));
  for (const Block& block : blocks) digest.add(rehearsing() ? block.offset : 0);
  return static_cast<uint32_t>(digest.words[0]);
}

void check_own_count(const Submission& submission, const char* name, uint64_t count,
                     const char* list, const void* counts) {
  if (const uint64_t listed = entry_of(counts, submission.rank()); count != listed) {
    fail(HCCL_E_PARA, name, " is ", count, ", but ", list, "[", submission.rank(),
         "], this rank's entry, is ", listed);
  }
}

void check_distinct(const void* send, const void* recv) {
  if (send != nullptr && send == recv)
    fail(HCCL_E_PARA,
         "send_data and recv_data are the same buffer; an all-to-all cannot work in place");
}

// The rest of all_to_all_v and all_to_all_vc, once the blocks are known.
void queue_exchange(Submission& submission, Collective&& call, const void* send, const void* recv,
                    HcclDataType recv_type) {
  call.signature.recv_type = recv_type & 31U;
  rehearsal::check_exchanged_types(call.type(), recv_type);
  call.send = submission.input("send_data", send, call.send_bytes, 1);
  call.recv = submission.output("recv_data", recv, call.recv_bytes, 1);
  check_distinct(send, recv);
  const size_t sent = call.send_blocks[submission.rank()].bytes;
  const size_t received = call.recv_blocks[submission.rank()].bytes;
  if (sent != received) {
    fail(HCCL_E_PARA, "rank ", submission.layout().job_rank(submission.rank()), " sends itself ",
         sent, " bytes (send_counts), but expects ", received, " (recv_counts)");
  }
  submission.queue(std::move(call));
}

}  // namespace

HcclResult HcclAllReduce(void* sendBuf, void* recvBuf, uint64_t count, HcclDataType dataType,
                         HcclReduceOp op, HcclComm comm, aclrtStream stream) {
  return hccl_call([&] {
    queue_uniform({Operator::kAllReduce,
                   {"send_data", sendBuf, kOne, kOne},
                   {"recv_data", recvBuf, kOne, kOne},
                   "count",
                   count,
                   dataType,
                   op},
                  comm, stream);
  });
}

HcclResult HcclReduce(void* sendBuf, void* recvBuf, uint64_t count, HcclDataType dataType,
                      HcclReduceOp op, uint32_t root, HcclComm comm, aclrtStream stream) {
  return hccl_call([&] {
    queue_uniform({Operator::kReduce,
                   {"send_data", sendBuf, kOne, kOne},
                   {"recv_data", recvBuf, kOne, kUnused},
                   "count",
                   count,
                   dataType,
                   op,
                   root},
                  comm, stream);
  });
}

HcclResult HcclBroadcast(void* buf, uint64_t count, HcclDataType dataType, uint32_t root,
                         HcclComm comm, aclrtStream stream) {
  return hccl_call([&] {
    queue_uniform({Operator::kBroadcast,
                   {"buf", buf, kOne, kUnused},
                   {"buf", buf, kUnused, kOne},
                   "count",
                   count,
                   dataType,
                   HCCL_REDUCE_SUM,
                   root},
                  comm, stream);
  });
}

HcclResult HcclAllGather(void* sendBuf, void* recvBuf, uint64_t sendCount, HcclDataType dataType,
                         HcclComm comm, aclrtStream stream) {
  return hccl_call([&] {
    queue_uniform({Operator::kAllGather,
                   {"send_data", sendBuf, kOne, kOne},
                   {"recv_data", recvBuf, kEach, kEach},
                   "send_count",
                   sendCount,
                   dataType},
                  comm, stream);
  });
}

HcclResult HcclScatter(void* sendBuf, void* recvBuf, uint64_t recvCount, HcclDataType dataType,
                       uint32_t root, HcclComm comm, aclrtStream stream) {
  return hccl_call([&] {
    queue_uniform({Operator::kScatter,
                   {"send_data", sendBuf, kEach, kUnused},
                   {"recv_data", recvBuf, kOne, kOne},
                   "recv_count",
                   recvCount,
                   dataType,
                   HCCL_REDUCE_SUM,
                   root},
                  comm, stream);
  });
}

HcclResult HcclReduceScatter(void* sendBuf, void* recvBuf, uint64_t recvCount,
                             HcclDataType dataType, HcclReduceOp op, HcclComm comm,
                             aclrtStream stream) {
  return hccl_call([&] {
    queue_uniform({Operator::kReduceScatter,
                   {"send_data", sendBuf, kEach, kEach},
                   {"recv_data", recvBuf, kOne, kOne},
                   "recv_count",
                   recvCount,
                   dataType,
                   op},
                  comm, stream);
  });
}

HcclResult HcclAlltoAll(const void* sendBuf, uint64_t sendCount, HcclDataType sendType,
                        const void* recvBuf, uint64_t recvCount, HcclDataType recvType,
                        HcclComm comm, aclrtStream stream) {
  return hccl_call([&] {
    if (sendCount != 0 || recvCount != 0) {
      required(comm, "hccl_comm");
      required(stream, "stream");
      check_distinct(required(sendBuf, "send_data"), required(recvBuf, "recv_data"));
      if (sendCount != recvCount)
        fail(HCCL_E_PARA, "send_count is ", sendCount, " and recv_count is ", recvCount,
             "; they must be equal");
      if (sendType != recvType)
        fail(HCCL_E_PARA, "send_type is ", name_of(sendType), " and recv_type is ",
             name_of(recvType), "; they must be equal");
    }
    queue_uniform({Operator::kAllToAll,
                   {"send_data", sendBuf, kEach, kEach},
                   {"recv_data", recvBuf, kEach, kEach},
                   "send_count",
                   sendCount,
                   sendType},
                  comm, stream);
  });
}

HcclResult HcclBarrier(HcclComm comm, aclrtStream stream) {
  return hccl_call([&] {
    Collective call;
    call.signature = make_signature(Operator::kBarrier, 0, HCCL_DATA_TYPE_INT8);
    Submission(Operator::kBarrier, comm, stream).queue(std::move(call));
  });
}

HcclResult HcclAllGatherV(void* sendBuf, uint64_t sendCount, void* recvBuf, const void* recvCounts,
                          const void* recvDispls, HcclDataType dataType, HcclComm comm,
                          aclrtStream stream) {
  return hccl_call([&] {
    Submission submission(Operator::kAllGatherV, comm, stream);
    required(recvCounts, "recv_counts");
    required(recvDispls, "recv_displs");
    const size_t element = submission.check_type(dataType);
    Collective call;
    call.recv_bytes =
        submission.read_blocks(call.recv_blocks, "recv_counts", recvCounts, recvDispls, element);
    check_own_count(submission, "send_count", sendCount, "recv_counts", recvCounts);
    call.signature = make_signature(Operator::kAllGatherV, sendCount, dataType, HCCL_REDUCE_SUM,
                                    digest_of(call.recv_blocks, recvCounts));
    call.send_bytes = sendCount * element;
    call.send = submission.input("send_data", sendBuf, call.send_bytes, element);
    call.recv = submission.output("recv_data", recvBuf, call.recv_bytes, element);
    rehearsal::check_not_in_place(call);
    submission.queue(std::move(call));
  });
}

HcclResult HcclReduceScatterV(void* sendBuf, const void* sendCounts, const void* sendDispls,
                              void* recvBuf, uint64_t recvCount, HcclDataType dataType,
                              HcclReduceOp op, HcclComm comm, aclrtStream stream) {
  return hccl_call([&] {
    Submission submission(Operator::kReduceScatterV, comm, stream);
    required(sendCounts, "send_counts");
    required(sendDispls, "send_displs");
    const size_t element = submission.check_type(dataType, op);
    Collective call;
    call.send_bytes =
        submission.read_blocks(call.send_blocks, "send_counts", sendCounts, sendDispls, element);
    check_own_count(submission, "recv_count", recvCount, "send_counts", sendCounts);
    call.signature = make_signature(Operator::kReduceScatterV, recvCount, dataType, op,
                                    digest_of(call.send_blocks, sendCounts));
    call.recv_bytes = recvCount * element;
    call.send = submission.input("send_data", sendBuf, call.send_bytes, element);
    call.recv = submission.output("recv_data", recvBuf, call.recv_bytes, element);
    rehearsal::check_not_in_place(call);
    submission.queue(std::move(call));
  });
}

HcclResult HcclAlltoAllV(const void* sendBuf, const void* sendCounts, const void* sdispls,
                         HcclDataType sendType, const void* recvBuf, const void* recvCounts,
                         const void* rdispls, HcclDataType recvType, HcclComm comm,
                         aclrtStream stream) {
  return hccl_call([&] {
    Submission submission(Operator::kAllToAllV, comm, stream);
    required(sendCounts, "send_counts");
    required(sdispls, "send_displs");
    required(recvCounts, "recv_counts");
    required(rdispls, "recv_displs");
    const size_t send_element = submission.check_type(sendType, HCCL_REDUCE_SUM, "send_type");
    const size_t recv_element = submission.check_type(recvType, HCCL_REDUCE_SUM, "recv_type");
    Collective call;
    call.signature = make_signature(Operator::kAllToAllV, 0, sendType);
    call.send_bytes =
        submission.read_blocks(call.send_blocks, "send_counts", sendCounts, sdispls, send_element);
    call.recv_bytes =
        submission.read_blocks(call.recv_blocks, "recv_counts", recvCounts, rdispls, recv_element);
    queue_exchange(submission, std::move(call), sendBuf, recvBuf, recvType);
  });
}

HcclResult HcclAlltoAllVC(const void* sendBuf, const void* sendCountMatrix, HcclDataType sendType,
                          const void* recvBuf, HcclDataType recvType, HcclComm comm,
                          aclrtStream stream) {
  return hccl_call([&] {
    Submission submission(Operator::kAllToAllVC, comm, stream);
    const auto* const matrix =
        static_cast<const std::byte*>(required(sendCountMatrix, "send_count_matrix"));
    const size_t send_element = submission.check_type(sendType, HCCL_REDUCE_SUM, "send_type");
    const size_t recv_element = submission.check_type(recvType, HCCL_REDUCE_SUM, "recv_type");
    const size_t size = submission.size();
    const std::byte* const row = matrix + submission.rank() * size * sizeof(uint64_t);
    const std::byte* const column = matrix + submission.rank() * sizeof(uint64_t);
    Collective call;
    call.signature = make_signature(Operator::kAllToAllVC, 0, sendType, HCCL_REDUCE_SUM,
                                    digest_of(matrix, size * size));
    call.send_bytes = submission.read_blocks(call.send_blocks, "send_count_matrix[rank]", row,
                                             nullptr, send_element);
    call.recv_bytes = submission.read_blocks(call.recv_blocks, "send_count_matrix", column, nullptr,
                                             recv_element, size);
    queue_exchange(submission, std::move(call), sendBuf, recvBuf, recvType);
  });
}
