// The limits that control groups set on this process, in either version of the kernel's interface.
#pragma once

#include <cstdint>
#include <filesystem>

namespace hccl4py::engine {

// The processor time that a process's control groups allow it, as containers are limited.
struct CpuQuota {
  uint64_t millicores = 0;  // 0 if there is no limit.
  uint64_t group = 0;       // Equal for the processes that share the limit.
};

// The tightest limit.
CpuQuota read_cpu_quota(const std::filesystem::path& memberships = "/proc/self/cgroup",
                        const std::filesystem::path& mounts = "/sys/fs/cgroup");

// What can still be allocated on this machine, and in the tightest group.
uint64_t available_memory_bytes(const std::filesystem::path& memberships = "/proc/self/cgroup",
                                const std::filesystem::path& mounts = "/sys/fs/cgroup");

}  // namespace hccl4py::engine
