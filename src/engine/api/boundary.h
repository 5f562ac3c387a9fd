// The edge of the C ABI, where exceptions become a code and this thread's explanation.
#pragma once

#include <acl/acl_base.h>

#include <exception>

#include "support/error.h"

namespace hccl4py::engine {

// Stores the text of the exception being handled for aclGetRecentErrMsg.
[[gnu::cold]] HcclResult report_to_hccl(const char* call) noexcept;
[[gnu::cold]] aclError report_to_acl(const char* call) noexcept;
void report(const Error& error);

template <class Body>
HcclResult hccl_call(const Body& body, const char* call = __builtin_FUNCTION()) noexcept {
  try {
    body();
    return HCCL_SUCCESS;
  } catch (const std::exception&) {
    return report_to_hccl(call);
  }
}

template <class Body>
aclError acl_call(const Body& body, const char* call = __builtin_FUNCTION()) noexcept {
  try {
    body();
    return ACL_SUCCESS;
  } catch (const std::exception&) {
    return report_to_acl(call);
  }
}

// Passed as `call` by a query whose failure is an ordinary answer, and so is not printed.
inline constexpr const char* kProbe = nullptr;

// PTR, or ACL's 100000, if `pointer` is null.
template <class T>
T* required(T* pointer, const char* name) {
  if (pointer == nullptr) fail(HCCL_E_PTR, name, " is null");
  return pointer;
}

}  // namespace hccl4py::engine
