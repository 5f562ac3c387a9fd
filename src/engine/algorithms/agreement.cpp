// The comparison of calls. Every message carries its sender's signature, and the receiver checks
// the signature against its own call before touching the data.
#include <algorithm>

#include "algorithms/call.h"
#include "transport/topology.h"

namespace hccl4py::engine {
namespace {

size_t bytes_of(uint32_t type) { return element_bytes(static_cast<HcclDataType>(type)); }

// The call's send and receive types, as a bit set.
uint32_t types_in(const Signature& call) { return 1U << call.type | 1U << call.recv_type; }

std::string list_counts(const std::vector<Block>& blocks, uint32_t type) {
  constexpr size_t kShown = 32;
  std::string text = "[";
  for (size_t i = 0; i < std::min(blocks.size(), kShown); ++i) {
    text += concat(i == 0 ? "" : ", ", blocks[i].bytes / bytes_of(type));
  }
  return text + (blocks.size() > kShown ? ", ...]" : "]");
}

// The lower rank first, so that both ranks report the disagreement in the same words.
std::string both_calls(const Topology& topology, const Signature& ours, Rank peer,
                       const Signature& theirs) {
  const Rank self = topology.rank();
  const std::string first = concat("rank ", topology.job_rank(self), " called ", ours.describe());
  const std::string second =
      concat("rank ", topology.job_rank(peer), " called ", theirs.describe());
  return self < peer ? concat(first, ", but ", second) : concat(second, ", but ", first);
}

}  // namespace

Signature Collective::uneven_signature_for(Rank peer) const {
  Signature ours = signature;
  ours.set_count(send_blocks[peer].bytes / bytes_of(ours.type));
  if (kind() == Operator::kAllToAllV) {
    ours.detail = static_cast<uint32_t>(recv_blocks[peer].bytes / bytes_of(ours.recv_type));
  }
  return ours;
}

bool Collective::agrees(Rank self, Rank peer, const Signature& theirs) const {
  Signature expected = signature;
  switch (kind()) {
    case Operator::kAllGatherV:
      expected.set_count(recv_blocks[peer].bytes / bytes_of(signature.type));
      break;
    case Operator::kReduceScatterV:
      expected.set_count(send_blocks[self].bytes / bytes_of(signature.type));
      break;
    case Operator::kAllToAllV:
    case Operator::kAllToAllVC: {
      // Each side counts in its own type. The peer's types are ours, or ours exchanged.
      if (types_in(theirs) != types_in(signature)) return false;
      expected.type = theirs.type;
      expected.recv_type = theirs.recv_type;
      if (recv_blocks[peer].bytes % bytes_of(theirs.type) != 0) return false;
      expected.set_count(recv_blocks[peer].bytes / bytes_of(theirs.type));
      if (kind() == Operator::kAllToAllV) {
        expected.detail =
            static_cast<uint32_t>(send_blocks[peer].bytes / bytes_of(theirs.recv_type));
      }
      break;
    }
    default:
      break;
  }
  return same(expected.header(), theirs.header());
}

void Collective::check_closely(const Topology& topology, Rank peer, const Signature& theirs) const {
  const Rank self = topology.rank();
  if (agrees(self, peer, theirs)) return;
  if (theirs.origin != signature.origin) {
    blame({self, peer}, HCCL_E_PARA, "the ranks made ", signature.name_by_number(),
          " in different callbacks: ", both_calls(topology, signature_for(peer), peer, theirs),
          ". The callbacks that make collectives must follow the same calls on every rank, and "
          "run in the same order");
  }
  std::string counts;
  // With a method or a registered element, the counts are in HCCL's units, which the program may
  // not know.
  const bool shows_counts = signature.method == 0 && signature.element == 0;
  if (shows_counts && !send_blocks.empty())
    counts += concat("; rank ", topology.job_rank(self), " has send counts ",
                     list_counts(send_blocks, signature.type));
  if (shows_counts && !recv_blocks.empty())
    counts += concat("; rank ", topology.job_rank(self), " has recv counts ",
                     list_counts(recv_blocks, signature.recv_type));
  blame({self, peer}, HCCL_E_PARA, "the ranks disagree on ", signature.name_by_number(), ": ",
        both_calls(topology, signature_for(peer), peer, theirs), counts);
}

void Transfer::check_against(const Topology& topology, const Header& header) const {
  const Signature theirs = Signature::from(header);
  if (theirs.count != signature.count || theirs.type != signature.type ||
      theirs.number != signature.number || theirs.element != signature.element ||
      theirs.tag != signature.tag || theirs.method != signature.method) {
    blame({topology.rank(), peer()}, HCCL_E_PARA, "a send and its receive disagree (transfer #",
          signature.number, " of this pair): ", both_calls(topology, signature, peer(), theirs));
  }
}

}  // namespace hccl4py::engine
