// One call of an operator, and the signature by which ranks compare theirs.
#pragma once

#include <hccl/hccl_types.h>

#include <bit>
#include <string>
#include <vector>

#include "algorithms/operators.h"
#include "data_types.h"
#include "transport/link.h"

namespace hccl4py::engine {

class Topology;

inline std::string name_of(HcclDataType type) {
  return element_bytes(type) != 0 ? kTypes[type].name : std::to_string(type);
}

inline std::string name_of(HcclReduceOp op) {
  constexpr std::array kNames{"SUM", "PROD", "MAX", "MIN"};
  return op < kNames.size() ? kNames[op] : std::to_string(op);
}

// HcclReduceOp, and what a description can make of it.
enum class Combine : uint8_t {
  kSum,
  kProd,
  kMax,
  kMin,
  kAverage,
  kSumToAverage,
  kAny,
  kAll,
  kAnd,
  kOr,
  kXor
};

struct Signature {
  static constexpr uint64_t kCountMask = (uint64_t{1} << 36) - 1;
  static constexpr uint32_t kElementMask = (1U << 16) - 1;
  static constexpr uint32_t kMethodMask = (1U << 12) - 1;
  static constexpr uint32_t kOriginMask = (1U << 14) - 1;

  uint64_t count : 36 = 0;    // In the V forms, what goes to this one peer.
  uint64_t element : 16 = 0;  // See names.h, as for `method`.
  uint64_t method : 12 = 0;
  uint32_t number = 0;  // From 1, among the collectives of its sequence, or the sends of one pair.
  // The root; the peer of a send or receive; a digest of counts that every rank knows; or, for
  // all_to_all_v, the low bits of the count expected from this peer.
  uint32_t detail = 0;
  uint32_t tag = 0;
  Operator kind : 4 = Operator::kNone;
  Combine combine : 4 = Combine::kSum;
  uint32_t type : 5 = 0;
  uint32_t recv_type : 5 = 0;
  uint32_t origin : 14 = 0;  // Which callback made this collective; 0 if the program did.

  // The collectives of callbacks are a *sequence* of their own, apart from the program's.
  size_t sequence() const { return origin != 0 ? 1 : 0; }
  bool is_from_any() const { return kind == Operator::kRecv && detail == kNoRank; }
  void set_count(uint64_t value) { count = value & kCountMask; }
  HcclReduceOp op() const {
    if (combine <= Combine::kMin) return static_cast<HcclReduceOp>(combine);
    if (combine == Combine::kAny) return HCCL_REDUCE_MAX;
    return combine == Combine::kAll ? HCCL_REDUCE_MIN : HCCL_REDUCE_SUM;
  }

  static Signature from(const Header& header) { return std::bit_cast<Signature>(header); }
  Header header() const { return std::bit_cast<Header>(*this); }

  std::string name() const;
  // Such as "all_reduce(count=8, type=FP32, op=SUM)".
  std::string describe() const;
  // Such as "collective #3".
  std::string name_by_number() const;
  // The call after its number, such as "collective #3, all_reduce(...)".
  std::string describe_numbered() const;
};

// Unlike ==, this never becomes a call of memcmp.
inline bool same(const Header& a, const Header& b) {
  return ((a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2])) == 0;
}

struct Block {
  size_t offset;
  size_t bytes;
};

struct Collective {
  Signature signature;

  const std::byte* send = nullptr;
  std::byte* recv = nullptr;
  size_t send_bytes = 0;  // The whole of each buffer.
  size_t recv_bytes = 0;

  // What goes to, and comes from, each rank: packed blocks of one size, unless listed.
  size_t block_bytes = 0;
  std::vector<Block> send_blocks;
  std::vector<Block> recv_blocks;
  // The caller gave the blocks' addresses. The memory between the blocks is then not the call's,
  // and the sizes above are sums.
  bool is_scattered = false;
  // In a twin there are no buffers, and the sizes are only compared.
  bool has_buffers = true;

  Operator kind() const { return signature.kind; }
  HcclDataType type() const { return static_cast<HcclDataType>(signature.type); }
  HcclReduceOp op() const { return signature.op(); }
  Rank root() const { return signature.detail; }
  // Whether a reduction gives the same bits in any order of the ranks; see kernels.h.
  bool is_order_free() const {
    return op() == HCCL_REDUCE_MAX || op() == HCCL_REDUCE_MIN ||
           (!is_float(type()) && signature.combine != Combine::kAverage);
  }

  Block send_block(Rank peer) const {
    return send_blocks.empty() ? packed_block(peer) : send_blocks[peer];
  }
  Block recv_block(Rank peer) const {
    return recv_blocks.empty() ? packed_block(peer) : recv_blocks[peer];
  }

  Signature signature_for(Rank peer) const {
    return send_blocks.empty() ? signature : uneven_signature_for(peer);
  }

  // Fails with PARA unless the peer made the matching call.
  void check_against(const Topology& topology, Rank peer, const Header& theirs) const {
    if (!send_blocks.empty() || !recv_blocks.empty() || !same(theirs, signature.header()))
        [[unlikely]] {
      check_closely(topology, peer, Signature::from(theirs));
    }
  }

 private:
  Block packed_block(Rank peer) const { return {peer * block_bytes, block_bytes}; }
  Signature uneven_signature_for(Rank peer) const;
  bool agrees(Rank self, Rank peer, const Signature& theirs) const;
  void check_closely(const Topology& topology, Rank peer, const Signature& theirs) const;
};

// One send, receive, or copy to oneself.
struct Transfer {
  Signature signature;  // Its detail is the peer.
  const std::byte* send = nullptr;
  std::byte* recv = nullptr;
  size_t bytes = 0;
  uint32_t* source = nullptr;  // Where a receive from any source reports its sender.

  Rank peer() const { return signature.detail; }
  bool is_send() const { return signature.kind == Operator::kSend; }
  bool is_from_any() const { return signature.is_from_any(); }

  void check_against(const Topology& topology, const Header& theirs) const;
};

}  // namespace hccl4py::engine
