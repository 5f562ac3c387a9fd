#include "algorithms/call.h"

namespace hccl4py::engine {
namespace {

std::string type_name(uint8_t type) { return name_of(static_cast<HcclDataType>(type)); }

}  // namespace

std::string Signature::describe() const {
  std::string arguments = concat("count=", count, ", type=", type_name(type));
  if (reduces(kind)) arguments += concat(", op=", name_of(static_cast<HcclReduceOp>(op)));
  switch (kind) {
    case Operator::kBarrier:
      arguments.clear();
      break;
    case Operator::kReduce:
    case Operator::kBroadcast:
    case Operator::kScatter:
      arguments += concat(", root=", detail);
      break;
    case Operator::kSend:
    case Operator::kRecv:
      arguments += concat(", peer=", detail);
      break;
    case Operator::kAllToAllV:
      arguments =
          concat("send ", arguments, "; recv count=", detail, ", type=", type_name(recv_type));
      break;
    case Operator::kAllGatherV:
    case Operator::kReduceScatterV:
    case Operator::kAllToAllVC:
      arguments = concat("send ", arguments, ", digest of all counts=", std::hex, detail);
      break;
    default:
      break;
  }
  return concat(name_of(kind), "(", arguments, ")");
}

std::string Signature::describe_numbered() const {
  if (kind == Operator::kNone) return "none yet";
  return concat(is_point_to_point(kind) ? "transfer #" : "collective #", number, ", ", describe());
}

}  // namespace hccl4py::engine
