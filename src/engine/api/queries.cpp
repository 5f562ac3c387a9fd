// The entry points that ask about a communicator or the library.
#include <hccl/hccl.h>
#include <hccl4py/host.h>

#include <array>
#include <atomic>
#include <cstring>

#include "api/communicators.h"
#include "rehearsal/rules.h"
#include "runtime/device_failures.h"
#include "runtime/devices.h"

using namespace hccl4py::engine;

namespace {

std::atomic<int32_t> deterministic_setting{0};  // Any thread; relaxed. It changes no result.

// The plain engine lets ranks share a device, and a thread have none. So outside rehearsal the
// search falls back to the other devices.
Ref<Communicator> communicator_named(const char* name) {
  const int32_t device = current_device();
  const std::string_view wanted = required(name, "commName");
  std::array<std::vector<Ref<Communicator>>, 2> found;  // On this device, and on others.
  HandleTable<Communicator>::instance().for_each([&](const Ref<Communicator>& each) {
    if (each->identity().config.name == wanted)
      found[each->identity().device == device ? 0 : 1].push_back(each);
  });
  const auto& candidates = found[0].empty() && !rehearsing() ? found[1] : found[0];
  if (candidates.empty())
    fail(HCCL_E_NOT_FOUND, "device ", device, " has no communicator named ", in_quotes(name));
  if (candidates.size() > 1)
    fail(HCCL_E_PARA, candidates.size(), " communicators are named ", in_quotes(name));
  return candidates.front();
}

}  // namespace

HcclResult HcclCommGetHandleWithName(const char* commName, HcclComm* comm) {
  return hccl_call([&] { *required(comm, "comm") = communicator_named(commName).handle(); });
}

HcclResult HcclCommGetStatus(const char* commName, HcclCommStatus* status) {
  return hccl_call([&] {
    *required(status, "status") =
        communicator_named(commName)->failure() ? HCCL_COMM_STATUS_INVALID : HCCL_COMM_STATUS_READY;
  });
}

HcclResult HcclConfigGetInfo(HcclComm comm, HcclConfigType type, uint32_t infoLen, void* info) {
  return hccl_call([&] {
    const Ref<Communicator> communicator = communicator_at(comm);
    required(info, "info");
    if (rehearsing_atlas())
      fail(HCCL_E_NOT_SUPPORT, chip_profile().product, " does not report its config");
    const auto give_number = [&](uint32_t number) {
      if (infoLen != sizeof number) fail(HCCL_E_PARA, "the length is ", infoLen, ", but must be 4");
      std::memcpy(info, &number, sizeof number);
    };
    const auto give_text = [&](const std::string& text, uint32_t least) {
      if (infoLen < least)
        fail(HCCL_E_PARA, "the length is ", infoLen, ", but must be at least ", least);
      std::memcpy(info, text.c_str(), text.size() + 1);
    };
    const Config& config = communicator->identity().config;
    switch (type) {
      case HCCL_CONFIG_TYPE_OP_EXPANSION_MODE:
        return give_number(HCCL_OP_EXPANSION_MODE_HOST);
      case HCCL_CONFIG_TYPE_HCCL_ALGO:
        return give_text(config.algorithm, HCCL_COMM_ALGO_MAX_LENGTH);
      case HCCL_CONFIG_TYPE_UB_MULTI_CHANNEL_NUM:
      case HCCL_CONFIG_TYPE_DETERMINISTIC:
        return give_number(1);  // There is one channel, and results are always the same.
      case HCCL_CONFIG_TYPE_UDI:
        return give_text(config.udi, UDI_MAX_LENGTH);
      default:
        fail(HCCL_E_PARA, "config_type is ", static_cast<int>(type), ", but must be from 0 to 4");
    }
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
    const Ref<Communicator> communicator = communicator_at(comm);
    std::optional<Error> failure = communicator->failure();
    if (failure && !failure->reported() &&
        rehearsal::only_streams_report_failures(communicator->identity().device))
      failure.reset();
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
