#include "api/boundary.h"

#include <string>
#include <utility>

namespace hccl4py::engine {
namespace {

thread_local std::string recent_explanation;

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
}

HcclResult report_to_hccl() noexcept { return report_current(&Error::result, HCCL_E_MEMORY); }

aclError report_to_acl() noexcept { return report_current(&Error::acl_code, ACL_ERROR_BAD_ALLOC); }

}  // namespace hccl4py::engine

const char* aclGetRecentErrMsg() {
  thread_local std::string handed_out;
  handed_out = std::exchange(hccl4py::engine::recent_explanation, {});
  return handed_out.empty() ? nullptr : handed_out.c_str();
}
