#include "abi/failure.h"

#include <array>
#include <tuple>

namespace hccl4py {
namespace {

void check_exists(const char* function, bool exists) {
  if (!exists)
    throw Failure{HCCL_E_NOT_SUPPORT, function,
                  std::string("this CANN release has no symbol ") + function};
}

Failure attributed_to(HcclComm comm, Failure failure) {
  if (comm == nullptr) return failure;
  if (uint32_t rank = 0; the_library.HcclGetRankId(comm, &rank) == HCCL_SUCCESS)
    failure.rank = rank;
  failure.communicator = name_of(comm);
  failure.job_ranks = job_ranks_of(comm);
  if (the_library.is_engine()) failure.peer_pids = local_pids(comm, failure.peers);
  recent_explanation();
  return failure;
}

}  // namespace

std::string recent_explanation(const Library& table) {
  const char* const text = table.aclGetRecentErrMsg();
  return text != nullptr ? text : "";
}

Failure recent_failure(uint32_t result, const char* function, const Library& table) {
  Failure failure{result, function, recent_explanation(table)};
  const uint32_t* peers = nullptr;
  const uint32_t count = table.Hccl4pyGetRecentPeers(&peers);
  failure.peers.assign(peers, peers + count);
  return failure;
}

std::vector<uint32_t> job_ranks_of(HcclComm comm) {
  uint32_t size = 0;
  if (!the_library.is_engine() || the_library.HcclGetRankSize(comm, &size) != HCCL_SUCCESS)
    return {};
  std::vector<uint32_t> job_ranks;
  for (uint32_t rank = 0; rank < size; ++rank) {
    Hccl4pyMember member{};
    the_library.Hccl4pyCommGetMember(comm, rank, &member);
    job_ranks.push_back(member.jobRank);
  }
  return job_ranks;
}

void check_engine(HcclResult code) {
  if (code != HCCL_SUCCESS) throw recent_failure(code, "", the_engine);
}

std::vector<int32_t> local_pids(HcclComm comm, const std::vector<uint32_t>& ranks,
                                const Library& table) {
  std::vector<int32_t> pids;
  for (const uint32_t rank : ranks) {
    Hccl4pyMember member{};
    table.Hccl4pyCommGetMember(comm, rank, &member);
    if (member.pid != 0) pids.push_back(member.pid);
  }
  return pids;
}

std::optional<std::string> name_of(HcclComm comm) {
  std::array<char, COMM_NAME_MAX_LENGTH + 1> name{};
  if (the_library.HcclGetCommName(comm, name.data()) == HCCL_SUCCESS) return name.data();
  recent_explanation();
  return std::nullopt;
}

void throw_code(const char* function, bool exists, HcclResult code, HcclComm comm) {
  check_exists(function, exists);
  throw attributed_to(comm, recent_failure(code, function));
}

void throw_code(const char* function, bool exists, aclError code, HcclComm comm) {
  check_exists(function, exists);
  Failure failure = recent_failure(HCCL_E_RUNTIME, function);
  failure.acl_code = code;
  throw attributed_to(comm, std::move(failure));
}

std::optional<Failure> failure_of(HcclComm comm) {
  HcclResult code = HCCL_SUCCESS;  // Ascend 950 returns without writing it.
  const HcclResult asked = the_library.HcclGetCommAsyncError(comm, &code);
  Failure failure = recent_failure(code, "");
  if (asked != HCCL_SUCCESS || code == HCCL_SUCCESS) return std::nullopt;
  return attributed_to(comm, std::move(failure));
}

Failure refine(Failure failure, HcclComm comm) {
  if (comm == nullptr || !failure.acl_code) return failure;
  std::optional<Failure> own = failure_of(comm);
  if (!own) return attributed_to(comm, std::move(failure));
  own->function = failure.function;
  if (own->explanation.empty() || (own->peers.empty() && !failure.peers.empty())) {
    std::tie(own->explanation, own->peers, own->peer_pids) =
        std::tie(failure.explanation, failure.peers, failure.peer_pids);
  }
  return *own;
}

void check_float8_numbering() {
  constexpr uint32_t kFirstWithTodaysNumbers = 9;
  if (config_capability().value_or(0) < kFirstWithTodaysNumbers) {
    throw Failure{HCCL_E_NOT_SUPPORT, "",
                  "releases before CANN 8.5 number the 8-bit float types differently, or lack "
                  "them; send them as UINT8"};
  }
}

}  // namespace hccl4py
