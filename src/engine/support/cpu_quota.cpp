#include "support/cpu_quota.h"

#include <sys/stat.h>

#include <fstream>

namespace hccl4py::engine {
namespace {

namespace fs = std::filesystem;

// No limit is "max" in version 2, and -1 in version 1.
CpuQuota quota_of(const fs::path& group) {
  int64_t quota = 0;
  int64_t period = 0;
  std::ifstream(group / "cpu.max") >> quota >> period;
  std::ifstream(group / "cpu.cfs_quota_us") >> quota;
  std::ifstream(group / "cpu.cfs_period_us") >> period;
  struct stat status{};
  if (quota <= 0 || period <= 0 || stat(group.c_str(), &status) != 0) return {};
  return {static_cast<uint64_t>((quota * 1000 + period - 1) / period), status.st_ino};
}

}  // namespace

CpuQuota read_cpu_quota(const fs::path& memberships, const fs::path& mounts) {
  CpuQuota tightest;
  std::ifstream lines(memberships);
  for (std::string number, controllers, name; std::getline(lines, number, ':') &&
                                              std::getline(lines, controllers, ':') &&
                                              std::getline(lines, name);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos)
      continue;
    // A container may see its own group at the top of the mount, and the full name nowhere.
    for (fs::path group = fs::path(name).relative_path();; group = group.parent_path()) {
      const CpuQuota found = quota_of(mounts / controllers / group);
      if (found.millicores != 0 &&
          (tightest.millicores == 0 || found.millicores <= tightest.millicores))
        tightest = found;
      if (group.empty()) break;
    }
  }
  return tightest;
}

}  // namespace hccl4py::engine
