#include "abi/failure.h"

namespace hccl4py {
namespace {

void check_exists(const char* function, bool exists) {
  if (!exists)
    throw Failure{HCCL_E_NOT_SUPPORT, function,
                  std::string("this CANN release has no symbol ") + function};
}

}  // namespace

std::string recent_explanation() {
  const char* const text = the_library.aclGetRecentErrMsg();
  return text != nullptr ? text : "";
}

std::optional<uint32_t> rank_in(HcclComm comm) {
  uint32_t rank = 0;
  if (comm == nullptr) return std::nullopt;
  if (the_library.HcclGetRankId(comm, &rank) == HCCL_SUCCESS) return rank;
  recent_explanation();
  return std::nullopt;
}

void throw_code(const char* function, bool exists, HcclResult code, HcclComm comm) {
  check_exists(function, exists);
  throw Failure{code, function, recent_explanation(), std::nullopt, rank_in(comm)};
}

void throw_code(const char* function, bool exists, aclError code, HcclComm comm) {
  check_exists(function, exists);
  throw Failure{HCCL_E_RUNTIME, function, recent_explanation(), code, rank_in(comm)};
}

Failure refine(Failure failure, HcclComm comm) {
  if (comm == nullptr || !failure.acl_code) return failure;
  HcclResult code = HCCL_SUCCESS;  // Ascend 950 returns without writing it.
  const bool has_code =
      the_library.HcclGetCommAsyncError(comm, &code) == HCCL_SUCCESS && code != HCCL_SUCCESS;
  const std::string explanation = recent_explanation();
  if (has_code) {
    failure.result = code;
    failure.acl_code.reset();
    if (!explanation.empty()) failure.explanation = explanation;
  }
  failure.rank = rank_in(comm);
  return failure;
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
