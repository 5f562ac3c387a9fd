#include "api/boundary.h"

#include <acl/acl_rt.h>
#include <hccl4py/host.h>

#include <atomic>
#include <string>
#include <utility>

#include "support/settings.h"

namespace hccl4py::engine {
namespace {

thread_local std::string recent_explanation;
thread_local std::vector<uint32_t> recent_peers;
thread_local aclError last_acl_error = ACL_SUCCESS;

// Any thread; relaxed.
std::atomic<bool> is_printing_wanted{false};
std::atomic<bool> is_printing_forbidden{false};

// A program that retries in a loop hears each reason once.
void print_refusal(const char* call, const Error& error) {
  thread_local std::string last;
  if (call != kProbe && is_printing_wanted.load(std::memory_order_relaxed) &&
      !is_printing_forbidden.load(std::memory_order_relaxed) &&
      std::exchange(last, error.what()) != error.what())
    warn(concat(call, " failed: ", error.what()));
}

template <class Code>
Code report_current(const char* call, Code (Error::*code_of)() const, Code out_of_memory) noexcept {
  try {
    const Error error = current_error();
    report(error);
    print_refusal(call, error);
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

HcclResult report_to_hccl(const char* call) noexcept {
  return report_current(call, &Error::result, HCCL_E_MEMORY);
}

aclError report_to_acl(const char* call) noexcept {
  return last_acl_error = report_current(call, &Error::acl_code, ACL_ERROR_BAD_ALLOC);
}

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

aclError aclrtGetLastError(aclrtLastErrLevel level) {
  return level == ACL_RT_THREAD_LEVEL ? std::exchange(hccl4py::engine::last_acl_error, ACL_SUCCESS)
                                      : ACL_ERROR_RT_PARAM_INVALID;
}

void Hccl4pyPrintRefusals(bool prints) {
  using namespace hccl4py::engine;
  (prints ? is_printing_wanted : is_printing_forbidden).store(true, std::memory_order_relaxed);
}
