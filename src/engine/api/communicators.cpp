// The entry points that create and destroy communicators, and those of groups.
#include <hccl/hccl.h>
#include <hccl4py/host.h>

#include <map>
#include <mutex>

#include "api/acl_streams.h"
#include "api/boundary.h"
#include "api/communicators.h"
#include "api/group.h"
#include "communicator/chip_rules.h"
#include "communicator/creation.h"
#include "communicator/shrink.h"
#include "rehearsal/launches.h"
#include "rehearsal/rules.h"
#include "runtime/devices.h"

using namespace hccl4py::engine;

namespace {

thread_local InitOptions init_options;

// A rendezvous cannot notice the death of a rank that has not joined it, but the parent
// communicator can.
class ParentWatch {
 public:
  ParentWatch(HcclComm parent, std::span<const Rank> members)
      : parent_(parent), members_(members.begin(), members.end()) {}

  void check() {
    if (parent_ == nullptr || Clock::now() < next_check_) return;
    next_check_ = Clock::now() + kInterval;
    // A rank that has just gone may have finished its part, so the init gets one more interval.
    throw_if(cause_);
    const Ref<Communicator> parent = communicator_at(parent_);
    if (const auto failure = parent->failure())
      cause_.emplace(HCCL_E_REMOTE, concat("the parent communicator failed: ", failure->what()));
    for (const Rank rank : parent->departed()) {
      if (const auto found = std::ranges::find(members_, rank); found != members_.end()) {
        cause_ = Error(HCCL_E_REMOTE,
                       concat("rank ", parent->layout().job_rank(rank), " left ",
                              parent->describe(), " or died while that was being split"),
                       {static_cast<Rank>(found - members_.begin())});
      }
    }
  }

 private:
  static constexpr Duration kInterval = 200ms;

  HcclComm parent_;
  std::vector<Rank> members_;
  Instant next_check_ = Clock::now() + kInterval;
  std::optional<Error> cause_;
};

struct StateCallbacks {
  std::mutex mutex;
  std::map<std::string, std::pair<HcclCommStateCallback, void*>> by_name;
};

void run_callbacks(HcclComm comm, HcclCommStatePhase phase) {
  if (rehearsing_atlas()) return;
  std::unique_lock lock(per_process<StateCallbacks>().mutex);
  const auto callbacks = per_process<StateCallbacks>().by_name;
  lock.unlock();
  for (const auto& [name, callback] : callbacks) callback.first(comm, phase, callback.second);
}

void init(HcclComm* comm, decltype(Init::create) create) {
  if (Group* const group = Group::open())
    return group->add({current_device(), std::move(create)}, comm);
  try {
    *comm = create(init_options).handle();
  } catch (const Error& error) {
    // A member's death can look like a used-up root info, or like a fault of the network.
    const HcclResult code = error.result();
    if (!init_options.has_parent ||
        (code != HCCL_E_PARA && code != HCCL_E_NETWORK && code != HCCL_E_TCP_CONNECT))
      throw;
    for (int i = 0; i < 25; ++i, std::this_thread::sleep_for(20ms)) init_options.watch();
    throw;
  }
}

void init_from_root_info(uint32_t size, const HcclRootInfo* info, uint32_t rank,
                         const HcclCommConfig* config, HcclComm* comm) {
  check_rank_count(size, rank);
  required(info, "root_info");
  required(comm, "comm");
  init(comm, [=, copy = *info, read = Config::read(config)](const InitOptions& options) {
    return create_from_root_info(copy, size, rank, read, options);
  });
}

void init_from_table(const char* path, uint32_t rank, const HcclCommConfig* config,
                     HcclComm* comm) {
  required(path, "cluster_info");
  required(comm, "comm");
  init(comm,
       [=, copy = std::string(path), read = Config::read(config)](const InitOptions& options) {
         return create_from_table(copy, rank, read, options);
       });
}

}  // namespace

HcclResult HcclGetRootInfo(HcclRootInfo* rootInfo) {
  return hccl_call([&] {
    rehearsal::renew_cached_device();
    required(rootInfo, "root_info");
    *rootInfo = make_root_info(init_options.is_twin);
  });
}

HcclResult HcclCommInitRootInfo(uint32_t nRanks, const HcclRootInfo* rootInfo, uint32_t rank,
                                HcclComm* comm) {
  return hccl_call([&] { init_from_root_info(nRanks, rootInfo, rank, nullptr, comm); });
}

HcclResult HcclCommInitRootInfoConfig(uint32_t nRanks, const HcclRootInfo* rootInfo, uint32_t rank,
                                      const HcclCommConfig* config, HcclComm* comm) {
  return hccl_call([&] {
    if (config == nullptr) fail(chip_profile().null_config, "config is null");
    init_from_root_info(nRanks, rootInfo, rank, config, comm);
  });
}

HcclResult HcclGetRootInfoScalable(HcclRootInfo* rootInfo) { return HcclGetRootInfo(rootInfo); }

// One root serves as many ranks as the engine takes, so all ranks meet at the first root.
HcclResult HcclCommInitRootInfoScalable(uint32_t nRanks, uint32_t nRoot,
                                        const HcclRootInfo* rootInfoList, uint32_t rank,
                                        uint32_t nExtRoot, const HcclCommConfig* config,
                                        HcclComm* comm) {
  return hccl_call([&] {
    check_rank_count(nRanks, rank);
    if (nRoot == 0 || nRoot > nRanks || nExtRoot != 0) {
      fail(HCCL_E_PARA, "there are ", nRoot, " root infos and n_ext_root is ", nExtRoot,
           ", but there must be from 1 to nranks, and that must be 0");
    }
    const std::span roots(required(rootInfoList, "root_infos"), nRoot);
    required(config, "config");
    // The other roots' servers would go on waiting, so a one-rank init uses each of them up.
    if (rank != 0 && rank < nRoot)
      destroy(create_from_root_info(roots[rank], 1, 0, Config::read(nullptr), {}));
    init_from_root_info(nRanks, roots.data(), rank, config, comm);
  });
}

HcclResult HcclCommInitClusterInfo(const char* clusterInfo, uint32_t rank, HcclComm* comm) {
  return hccl_call([&] { init_from_table(clusterInfo, rank, nullptr, comm); });
}

HcclResult HcclCommInitClusterInfoConfig(const char* clusterInfo, uint32_t rank,
                                         HcclCommConfig* config, HcclComm* comm) {
  return hccl_call([&] { init_from_table(clusterInfo, rank, required(config, "config"), comm); });
}

HcclResult HcclCreateSubCommConfig(HcclComm* comm, uint32_t rankNum, uint32_t* rankIds,
                                   uint64_t subCommId, uint32_t subCommRankId,
                                   HcclCommConfig* config, HcclComm* subComm) {
  return hccl_call([&] {
    constexpr uint64_t kNotAMember = 0xFFFFFFFF;
    if (rankIds == nullptr && subCommId == kNotAMember) return;
    if (rankIds == nullptr || subCommId == kNotAMember) {
      fail(HCCL_E_PARA,
           "a rank outside the sub-communicator gives both a null rank_ids and the sub_comm_id "
           "0xFFFFFFFF; a member gives neither");
    }
    const Ref<Communicator> parent = communicator_at(*required(comm, "hccl_comm"));
    required(subComm, "sub_comm");
    *subComm = create_sub(*parent, {rankIds, rankNum}, subCommId, subCommRankId,
                          Config::read(required(config, "config")))
                   .handle();
  });
}

HcclResult HcclCommInitAll(uint32_t ndev, int32_t* devices, HcclComm* comms) {
  return hccl_call([&] {
    if (ndev == 0) fail(HCCL_E_PARA, "devices is empty");
    required(comms, "comms");
    for (const Ref<Communicator>& communicator : create_all({required(devices, "devices"), ndev}))
      *comms++ = communicator.handle();
  });
}

HcclResult HcclCommDestroy(HcclComm comm) {
  return hccl_call([&] {
    rehearsal::renew_cached_device();
    if (comm == nullptr) return;
    const Ref<Communicator> communicator = communicator_at(comm);
    rehearsal::check_destroy(communicator->identity());
    if (Group* const group = Group::open()) group->note_destroy();
    run_callbacks(comm, HCCL_COMM_STATE_PHASE_DESTROY_PRE);
    destroy(communicator);
    run_callbacks(comm, HCCL_COMM_STATE_PHASE_DESTROY_POST);
  });
}

HcclResult HcclCommRegCommStateCallback(const char* name, HcclCommStateCallback callback,
                                        void* args) {
  return hccl_call([&] {
    const std::lock_guard lock(per_process<StateCallbacks>().mutex);
    per_process<StateCallbacks>().by_name[required(name, "name")] = {required(callback, "callback"),
                                                                     args};
    if (rehearsing_atlas())
      warn(concat(chip_profile().product, " takes a state callback, but never calls it"));
  });
}

HcclResult HcclGroupStart() { return hccl_call(Group::start); }

HcclResult HcclGroupEnd() {
  return hccl_call([] { Group::end(init_options.watch); });
}

HcclResult HcclGroupStatusGet(bool* isInGroup) {
  return hccl_call([&] { *required(isInGroup, "isInGroup") = Group::open() != nullptr; });
}

void Hccl4pySetInitOptions(const Hccl4pyInitOptions* options) {
  init_options = {};
  if (options == nullptr) return;
  if (options->jobRank >= 0) init_options.job_rank = options->jobRank;
  init_options.job = options->job;
  init_options.is_twin = options->isTwin;
  init_options.job_ranks.assign(options->jobRanks, options->jobRanks + options->jobRankCount);
  init_options.has_parent = options->parent != nullptr;
  init_options.watch = [verdict = options->verdict, argument = options->argument,
                        parent = ParentWatch(
                            options->parent,
                            {options->parentRanks, options->parentRankCount})]() mutable {
    parent.check();
    const HcclResult result = verdict != nullptr ? verdict(argument) : HCCL_SUCCESS;
    if (result != HCCL_SUCCESS)
      fail(result, result == HCCL_E_TIMEOUT ? "the timeout argument" : "its init was interrupted");
  };
}

HcclResult Hccl4pyCommExpire(HcclComm comm, aclrtStream stream, const char* setting) {
  return hccl_call(
      [&] { communicator_at(comm)->expire(*own_stream_at(stream), required(setting, "setting")); });
}

HcclResult Hccl4pyCommSelectByTag(HcclComm comm) {
  return hccl_call([&] {
    if (rehearsing()) fail(HCCL_E_NOT_SUPPORT, "a chip has no tags, nor receives from any source");
    communicator_at(comm)->select_by_tag();
  });
}

HcclResult Hccl4pyRootInfoOpensPort(const HcclRootInfo* rootInfo, bool* opensPort) {
  return hccl_call(
      [&] { *required(opensPort, "opensPort") = opens_port(*required(rootInfo, "root_info")); });
}

HcclResult Hccl4pyCommIsDeadlocked(HcclComm comm, bool* isDeadlocked) {
  return hccl_call(
      [&] { *required(isDeadlocked, "isDeadlocked") = communicator_at(comm)->is_deadlocked(); });
}

HcclResult Hccl4pyCommMatchLayout(HcclComm comm, uint32_t layout, bool* isAlike) {
  return hccl_call(
      [&] { *required(isAlike, "isAlike") = communicator_at(comm)->match_layout(layout); });
}

HcclResult Hccl4pyCommAbort(HcclComm comm, aclrtStream stream) {
  return hccl_call([&] { communicator_at(comm)->abort(*own_stream_at(stream)); });
}

HcclResult Hccl4pyCommSplit(HcclComm parent, const uint32_t* ranks, uint32_t count,
                            const HcclCommConfig* config, Hccl4pyExchange exchange, void* argument,
                            HcclComm* part) {
  return hccl_call([&] {
    required(exchange, "exchange");
    required(part, "part");
    const Ref<Communicator> made =
        create_split(*communicator_at(parent), {required(ranks, "ranks"), count},
                     Config::read(config), [&](uint64_t own) {
                       std::vector<uint64_t> words(count);
                       if (!exchange(argument, own, words.data())) words.clear();
                       return words;
                     });
    *part = made ? made.handle() : nullptr;
  });
}

HcclResult Hccl4pyCommShrink(HcclComm comm, uint64_t timeoutMs, HcclComm* shrunk) {
  return hccl_call([&] {
    required(shrunk, "shrunk");
    Limit limit = connect_limit();
    if (timeoutMs != 0)
      limit.duration = std::chrono::milliseconds(std::min<uint64_t>(timeoutMs, UINT32_MAX));
    *shrunk = shrink(*communicator_at(comm), limit, init_options.watch).handle();
  });
}
