#include "support/control_groups.h"

#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <vector>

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

// The number that follows the word `key` in a kernel file; the first word if `key` is empty.
std::optional<uint64_t> read_figure(const fs::path& path, std::string_view key = {}) {
  std::ifstream file(path);
  std::string word;
  while (word != key && file >> word) {
  }
  uint64_t figure = 0;
  return file >> figure ? std::optional(figure) : std::nullopt;
}

// The folders of the process's groups for this controller, and of their ancestors, innermost first.
std::vector<fs::path> groups_of(const std::string& controller, const fs::path& memberships,
                                const fs::path& mounts) {
  std::vector<fs::path> groups;
  std::ifstream lines(memberships);
  for (std::string number, controllers, name; std::getline(lines, number, ':') &&
                                              std::getline(lines, controllers, ':') &&
                                              std::getline(lines, name);) {
    if (!controllers.empty() &&
        ("," + controllers + ",").find("," + controller + ",") == std::string::npos)
      continue;
    // A container may see its own group at the top of the mount, and the full name nowhere.
    for (fs::path group = fs::path(name).relative_path();; group = group.parent_path()) {
      groups.push_back(mounts / controllers / group);
      if (group.empty()) break;
    }
  }
  return groups;
}

}  // namespace

CpuQuota read_cpu_quota(const fs::path& memberships, const fs::path& mounts) {
  CpuQuota tightest;
  for (const fs::path& group : groups_of("cpu", memberships, mounts)) {
    const CpuQuota found = quota_of(group);
    if (found.millicores != 0 &&
        (tightest.millicores == 0 || found.millicores <= tightest.millicores))
      tightest = found;
  }
  return tightest;
}

uint64_t available_memory_bytes(const fs::path& memberships, const fs::path& mounts) {
  uint64_t bytes = UINT64_MAX;
  if (const auto kib = read_figure("/proc/meminfo", "MemAvailable:")) bytes = *kib * 1024;
  for (const fs::path& group : groups_of("memory", memberships, mounts)) {
    const auto limit_by = [&](const char* limit_file, const char* anonymous, const char* shared) {
      const std::optional<uint64_t> limit = read_figure(group / limit_file);
      if (!limit) return;
      const uint64_t used = read_figure(group / "memory.stat", anonymous).value_or(0) +
                            read_figure(group / "memory.stat", shared).value_or(0);
      bytes = std::min(bytes, *limit - std::min(*limit, used));
    };
    limit_by("memory.max", "anon", "shmem");
    limit_by("memory.limit_in_bytes", "total_rss", "total_shmem");
  }
  return bytes;
}

}  // namespace hccl4py::engine
