// Rank tables, versions 1.0, 1.2 and 2.0.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "chip/chip.h"
#include "rendezvous/endpoint.h"

namespace hccl4py::engine {

struct RankTable {
  struct Entry {
    std::string server;
    uint32_t device = 0;
    std::string host_ip;  // May be empty, or a placeholder.
    uint16_t host_port = 0;
  };

  std::vector<Entry> ranks;
  // Of what the table means, so that its spelling does not matter.
  Digest digest;

  size_t server_count() const;
  // Where the ranks meet. `job` tells apart two launches from one table.
  Endpoint endpoint(const std::string& name, const std::string& job, bool is_twin) const;
};

// These return nothing for a table that is marked as still initialising. With Chip::kNone they
// accept more than any chip does. An error gives the file, the field and the fix.
std::optional<RankTable> parse_rank_table(std::string_view text, const std::string& path,
                                          Chip chip);
std::optional<RankTable> read_rank_table(const std::string& path, Chip chip);

// hcclJobID if it is set; else HCCL4PY_JOB_ID; else what the launcher calls this job.
std::string job_identity(uint64_t configured);

}  // namespace hccl4py::engine
