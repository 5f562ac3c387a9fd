// The entry points that create, query and destroy communicators.
#include <hccl/hccl.h>
#include <hccl4py/host.h>

#include <array>
#include <atomic>

#include "api/acl_streams.h"
#include "api/boundary.h"
#include "communicator/creation.h"
#include "rehearsal/rules.h"
#include "runtime/devices.h"

using namespace hccl4py::engine;

namespace {

thread_local InitOptions init_options;
std::atomic<int32_t> deterministic_setting{0};  // Any thread; relaxed. It changes no result.

Ref<Communicator> communicator_at(HcclComm comm) {
  return HandleTable<Communicator>::instance().at(required(comm, "hccl_comm"));
}

void init_from_root_info(uint32_t size, const HcclRootInfo* info, uint32_t rank,
                         const HcclCommConfig* config, HcclComm* comm) {
  check_rank_count(size, rank);
  required(info, "root_info");
  required(comm, "comm");
  *comm = create_from_root_info(*info, size, rank, Config::read(config), init_options).handle();
}

void init_from_table(const char* path, uint32_t rank, const HcclCommConfig* config,
                     HcclComm* comm) {
  required(path, "cluster_info");
  required(comm, "comm");
  *comm = create_from_table(path, rank, Config::read(config), init_options).handle();
}

}  // namespace

HcclResult HcclGetRootInfo(HcclRootInfo* rootInfo) {
  return hccl_call([&] {
    current_device();
    required(rootInfo, "root_info");
    *rootInfo = make_root_info();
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
    current_device();
    if (comm == nullptr) return;
    const Ref<Communicator> communicator = communicator_at(comm);
    rehearsal::check_destroy(communicator->identity());
    destroy(communicator);
  });
}

HcclResult HcclGetRankSize(HcclComm comm, uint32_t* rankSize) {
  return hccl_call([&] { *required(rankSize, "rankSize") = communicator_at(comm)->size(); });
}

HcclResult HcclGetRankId(HcclComm comm, uint32_t* rank) {
  return hccl_call([&] { *required(rank, "rank") = communicator_at(comm)->rank(); });
}

HcclResult HcclGetCommName(HcclComm comm, char* commName) {
  return hccl_call([&] {
    const Ref<Communicator> communicator = communicator_at(comm);
    const size_t length = communicator->identity().config.name.copy(required(commName, "commName"),
                                                                    COMM_NAME_MAX_LENGTH - 1);
    commName[length] = '\0';
  });
}

HcclResult HcclGetCommAsyncError(HcclComm comm, HcclResult* asyncError) {
  return hccl_call([&] {
    const std::optional<Error> failure = communicator_at(comm)->failure();
    *required(asyncError, "asyncError") = failure ? failure->result() : HCCL_SUCCESS;
    if (failure) report(*failure);
  });
}

const char* HcclGetErrorString(HcclResult code) {
  static constexpr std::array kTexts{"no error",
                                     "bad parameter",
                                     "null pointer",
                                     "memory error",
                                     "internal error",
                                     "not supported",
                                     "not found",
                                     "resource unavailable",
                                     "system call failed",
                                     "timed out",
                                     "cannot open a file",
                                     "TCP connection failed",
                                     "RoCE connection failed",
                                     "TCP transfer failed",
                                     "RoCE transfer failed",
                                     "runtime call failed",
                                     "driver call failed",
                                     "profiling call failed",
                                     "CCE call failed",
                                     "network error",
                                     "try again",
                                     "a peer failed",
                                     "communicator is suspended",
                                     "retry failed",
                                     "out of device memory"};
  return code < kTexts.size() ? kTexts[code] : "unknown error";
}

uint32_t HcclGetCommConfigCapability() {
  uint32_t capability = HCCL_COMM_CONFIG_RESERVED;
  hccl_call([&] { capability = chip_profile().config_capability; });
  return capability;
}

HcclResult HcclSetConfig(HcclConfig config, HcclConfigValue configValue) {
  return hccl_call([&] {
    if (config != HCCL_DETERMINISTIC || deterministic_variable() ||
        chip_profile().is_always_deterministic)
      return;
    if (configValue.value < 0 || configValue.value > 2)
      fail(HCCL_E_PARA, "configValue is ", configValue.value, ", but must be 0, 1 or 2");
    rehearsal::check_deterministic_mode(configValue.value);
    deterministic_setting.store(configValue.value, std::memory_order_relaxed);
  });
}

HcclResult HcclGetConfig(HcclConfig config, HcclConfigValue* configValue) {
  return hccl_call([&] {
    required(configValue, "configValue");
    if (config != HCCL_DETERMINISTIC) return;
    const int32_t chosen =
        deterministic_variable().value_or(deterministic_setting.load(std::memory_order_relaxed));
    configValue->value = chip_profile().is_always_deterministic ? 1 : chosen;
  });
}

void Hccl4pySetInitOptions(const Hccl4pyInitOptions* options) {
  init_options = {};
  if (options == nullptr) return;
  if (options->jobRank >= 0) init_options.job_rank = options->jobRank;
  if (options->verdict == nullptr) return;
  init_options.watch = [verdict = options->verdict, argument = options->argument] {
    const HcclResult result = verdict(argument);
    if (result != HCCL_SUCCESS)
      fail(result, result == HCCL_E_TIMEOUT ? "the timeout argument" : "its init was interrupted");
  };
}

HcclResult Hccl4pyCommGetMember(HcclComm comm, uint32_t rank, Hccl4pyMember* member) {
  return hccl_call([&] {
    const Ref<Communicator> communicator = communicator_at(comm);
    const Topology& layout = communicator->layout();
    if (rank >= layout.size()) fail(HCCL_E_PARA, "the communicator has no rank ", rank);
    const Member& found = layout.member(rank);
    *required(member, "member") = {found.job_rank,
                                   static_cast<uint32_t>(layout.local_rank_of(rank)), found.device,
                                   layout.is_local(rank) ? found.pid : 0};
  });
}

HcclResult Hccl4pyCommExpire(HcclComm comm, aclrtStream stream, const char* setting) {
  return hccl_call(
      [&] { communicator_at(comm)->expire(*own_stream_at(stream), required(setting, "setting")); });
}

HcclResult Hccl4pyCommAbort(HcclComm comm, aclrtStream stream) {
  return hccl_call([&] { communicator_at(comm)->abort(*own_stream_at(stream)); });
}
