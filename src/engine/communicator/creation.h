// The ways in which a communicator comes to be.
#pragma once

#include <functional>
#include <span>

#include "communicator/communicator.h"

namespace hccl4py::engine {

// What HCCL's init calls cannot say.
struct InitOptions {
  std::function<void()> watch;     // See InitDeadline.
  bool has_parent = false;         // Whether `watch` watches a parent communicator.
  std::optional<Rank> job_rank{};  // If it differs from the rank.
  uint64_t job = 0;
  std::vector<uint32_t> job_ranks{};  // Every member's, if known.
  bool is_twin = false;
};

void check_rank_count(Rank size, Rank rank);

Ref<Communicator> create_from_root_info(const HcclRootInfo& info, Rank size, Rank rank,
                                        Config config, const InitOptions& options);
Ref<Communicator> create_from_table(const std::string& path, Rank rank, Config config,
                                    const InitOptions& options);
Ref<Communicator> create_sub(Communicator& parent, std::span<const Rank> ranks, uint64_t id,
                             Rank rank, Config config);
// As in Hccl4pyCommSplit.
Ref<Communicator> create_split(Communicator& parent, std::span<const Rank> ranks, Config config,
                               const WordExchange& exchange);
// One for each device, in this process.
std::vector<Ref<Communicator>> create_all(std::span<const int32_t> devices);

struct Init {
  int32_t device;
  std::function<Ref<Communicator>(const InitOptions&)> create;
};
// Runs each init in a thread of its own, while the calling thread polls `watch`, if any. All
// succeed, or none.
std::vector<Ref<Communicator>> create_together(std::span<const Init> inits,
                                               const std::function<void()>& watch);

void destroy(const Ref<Communicator>& communicator);

}  // namespace hccl4py::engine
