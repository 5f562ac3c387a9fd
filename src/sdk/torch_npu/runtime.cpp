// libascendcl.so for torch_npu: what torch_npu asks of the runtime beyond the SDK's libacl_rt.so.
#include <hccl4py/host.h>

#include <array>
#include <atomic>
#include <string_view>

#include "forward.h"
#include "stand_in.h"

namespace {

std::atomic<ThreadTest> program_thread_test{nullptr};  // Set once, by Python; relaxed.

// As in ascend_toolkit_install.info, which torch_npu reads too.
constexpr std::array<std::string_view, 4> kCannVersion{"9.1.0", "9", "1", "0"};

constexpr std::string_view kJitCompile = "disable";  // The one option that torch_npu reads.

struct PackageVersion {
  std::array<char, 128> whole;
  std::array<std::array<char, 64>, 4> parts;
  std::array<char, 128> reserved;
};

// From the runtime's platform files: the cube cores, the vector cores and the bytes of L2.
std::array<int64_t, 3> capabilities_of(std::string_view chip) {
  if (chip == "950") return {36, 72, 128 << 20};
  return chip == "a3" ? std::array<int64_t, 3>{24, 48, 192 << 20}
                      : std::array<int64_t, 3>{20, 40, 192 << 20};
}

}  // namespace

void Hccl4pySetThreadTest(ThreadTest test) {
  program_thread_test.store(test, std::memory_order_relaxed);
}

aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus* status) {
  const ThreadTest test = program_thread_test.load(std::memory_order_relaxed);
  if (test == nullptr || status == nullptr) return IN_ENGINE(aclrtQueryEventStatus)(event, status);
  bool is_complete = false;
  const aclError code = IN_ENGINE(Hccl4pyPollEvent)(event, test() != nullptr, &is_complete);
  *status = is_complete ? ACL_EVENT_RECORDED_STATUS_COMPLETE : ACL_EVENT_RECORDED_STATUS_NOT_READY;
  return code;
}

HCCL4PY_API aclError aclGetDeviceCapability(uint32_t /*device*/, uint32_t which, int64_t* value) {
  const char* const chip = IN_ENGINE(Hccl4pyGetChip)();
  if (chip == nullptr || which > 2) return ACL_ERROR_INVALID_PARAM;
  *value = capabilities_of(chip)[which];
  return ACL_SUCCESS;
}

HCCL4PY_API aclError aclsysGetCANNVersion(int32_t /*package*/, PackageVersion* version) {
  *version = {};
  kCannVersion[0].copy(version->whole.data(), version->whole.size());
  for (size_t i = 1; i < kCannVersion.size(); ++i)
    kCannVersion[i].copy(version->parts[i - 1].data(), version->parts[i - 1].size());
  return ACL_SUCCESS;
}

HCCL4PY_API aclError aclsysGetVersionStr(const char* /*package*/, char* version) {
  version[kCannVersion[0].copy(version, kCannVersion[0].size())] = '\0';
  return ACL_SUCCESS;
}

// All devices share the host's memory.
HCCL4PY_API aclError aclrtDeviceCanAccessPeer(int32_t* can, int32_t /*device*/, int32_t /*peer*/) {
  *can = 1;
  return ACL_SUCCESS;
}
HCCL4PY_API aclError aclrtDeviceEnablePeerAccess() { return ACL_SUCCESS; }

// Options for kernels and their compiler, which mean nothing to the CPU's kernels.
HCCL4PY_API aclError aclSetCompileopt() { return ACL_SUCCESS; }
HCCL4PY_API size_t aclGetCompileoptSize() { return kJitCompile.size() + 1; }
HCCL4PY_API aclError aclGetCompileopt(int32_t /*option*/, char* value, size_t room) {
  if (room <= kJitCompile.size()) return ACL_ERROR_INVALID_PARAM;
  value[kJitCompile.copy(value, room)] = '\0';
  return ACL_SUCCESS;
}
HCCL4PY_API aclError aclrtSetSysParamOpt() { return ACL_SUCCESS; }
HCCL4PY_API aclError aclrtCtxSetSysParamOpt() { return ACL_SUCCESS; }
HCCL4PY_API aclError aclrtSetOpExecuteTimeOut() { return ACL_SUCCESS; }
HCCL4PY_API aclError aclrtGetSysParamOpt(int32_t /*option*/, int64_t* value) {
  *value = 0;
  return ACL_SUCCESS;
}
