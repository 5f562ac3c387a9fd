#include "api/boundary.h"

#include <hccl4py/host.h>

#include <string>
#include <utility>

namespace hccl4py::engine {
namespace {

thread_local std::string recent_explanation;
thread_local std::vector<uint32_t> recent_peers;

template <class Code>
Code report_current(Code (Error::*code_of)() const, Code out_of_memory) noexcept {
  try {
    const Error error = current_error();
    report(error);
    return (error.*code_of)();
  } catch (const std::exception&) {
    return out_of_memory;
  }
}

}  // namespace

void report(const Error& error) {
  error.mark_reported();
  recent_explanation = error.what();
  recent_peers = error.peers();
}

HcclResult report_to_hccl() noexcept { return report_current(&Error::result, HCCL_E_MEMORY); }

aclError report_to_acl() noexcept { return report_current(&Error::acl_code, ACL_ERROR_BAD_ALLOC); }

}  // namespace hccl4py::engine

const char* aclGetRecentErrMsg() {
  thread_local std::string handed_out;
  handed_out = std::exchange(hccl4py::engine::recent_explanation, {});
  return handed_out.empty() ? nullptr : handed_out.c_str();
}

uint32_t Hccl4pyGetRecentPeers(const uint32_t** ranks) {
  thread_local std::vector<uint32_t> handed_out;
  handed_out = std::exchange(hccl4py::engine::recent_peers, {});
  if (ranks != nullptr) *ranks = handed_out.data();
  return static_cast<uint32_t>(handed_out.size());
}
