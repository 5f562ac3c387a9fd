// The table of operators. Each collective's planner has a file of its own in this folder.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace hccl4py::engine {

class Plan;
struct Collective;

using Planner = void(Plan& plan, const Collective& call);
Planner plan_all_reduce, plan_reduce, plan_reduce_scatter, plan_broadcast, plan_scatter,
    plan_all_gather, plan_all_to_all, plan_barrier;

enum class Operator : uint8_t {
  kNone,
  kAllReduce,
  kReduce,
  kReduceScatter,
  kReduceScatterV,
  kBroadcast,
  kScatter,
  kAllGather,
  kAllGatherV,
  kAllToAll,
  kAllToAllV,
  kAllToAllVC,
  kBarrier,
  kSend,
  kRecv,
  kBatchSendRecv,
};

constexpr bool reduces(Operator kind) {
  return kind >= Operator::kAllReduce && kind <= Operator::kReduceScatterV;
}
constexpr bool has_root(Operator kind) {
  return kind == Operator::kReduce || kind == Operator::kBroadcast || kind == Operator::kScatter;
}
constexpr bool is_point_to_point(Operator kind) { return kind >= Operator::kSend; }

struct OperatorInfo {
  const char* name;  // As in Python.
  Planner* planner;  // Null for sends and receives, which need no plan.
};

// In the order of Operator.
inline constexpr auto kOperators = std::to_array<OperatorInfo>({
    {"nothing", nullptr},
    {"all_reduce", plan_all_reduce},
    {"reduce", plan_reduce},
    {"reduce_scatter", plan_reduce_scatter},
    {"reduce_scatter_v", plan_reduce_scatter},
    {"broadcast", plan_broadcast},
    {"scatter", plan_scatter},
    {"all_gather", plan_all_gather},
    {"all_gather_v", plan_all_gather},
    {"all_to_all", plan_all_to_all},
    {"all_to_all_v", plan_all_to_all},
    {"all_to_all_vc", plan_all_to_all},
    {"barrier", plan_barrier},
    {"send", nullptr},
    {"recv", nullptr},
    {"batch_send_recv", nullptr},
});
static_assert(kOperators.size() <= 16, "Signature::kind has four bits");
static_assert(kOperators.size() == static_cast<size_t>(Operator::kBatchSendRecv) + 1);

inline Planner* planner_of(Operator kind) { return kOperators[static_cast<size_t>(kind)].planner; }

// `kind` may have come from a peer.
inline const char* name_of(Operator kind) {
  const auto index = static_cast<size_t>(kind);
  return index < kOperators.size() ? kOperators[index].name : "an unknown operator";
}

inline std::optional<Operator> operator_named(std::string_view name) {
  const auto* const found = std::ranges::find(kOperators, name, &OperatorInfo::name);
  if (found == kOperators.end()) return std::nullopt;
  return static_cast<Operator>(found - kOperators.begin());
}

}  // namespace hccl4py::engine
