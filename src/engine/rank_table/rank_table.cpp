#include "rank_table/rank_table.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <set>

#include "launchers.h"
#include "rehearsal/rules.h"
#include "rendezvous/secret.h"
#include "sockets/interface.h"
#include "support/environment.h"
#include "support/error.h"
#include "support/memory_file.h"

namespace hccl4py::engine {
namespace {

constexpr size_t kMostTableBytes = 64 * kMiB;
constexpr uint16_t kDefaultPort = 60000;
// HCCL may listen on this many ports from its first, so twins meet on the next.
constexpr uint16_t kPortsOfHccl = 32;

}  // namespace

std::optional<RankTable> read_rank_table(const std::string& path, Chip chip) {
  const auto refuse = [&](HcclResult code, const auto&... parts) {
    fail(code, "rank table ", in_quotes(path), parts...);
  };
  std::error_code error;
  const uintmax_t bytes = std::filesystem::file_size(path, error);
  if (error) {
    refuse(profile_of(chip).unreadable_table, " cannot be read: ", error.message(),
           "; give the path of a regular file");
  }
  rehearsal::check_table_path(chip, path);
  if (bytes > kMostTableBytes)
    refuse(HCCL_E_PARA, " has ", bytes, " bytes; the limit is ", kMostTableBytes);
  std::ifstream file(path, std::ios::binary);
  if (!file) refuse(HCCL_E_INTERNAL, " cannot be read: ", std::generic_category().message(errno));
  std::string text(bytes, '\0');
  file.read(text.data(), static_cast<std::streamsize>(bytes));
  text.resize(static_cast<size_t>(file.gcount()));
  return parse_rank_table(text, path, chip);
}

size_t RankTable::server_count() const {
  std::set<std::string_view> servers;
  for (const Entry& entry : ranks) servers.insert(entry.server);
  return servers.size();
}

Endpoint RankTable::endpoint(const std::string& name, const std::string& job, bool is_twin) const {
  Endpoint endpoint;
  endpoint.token = endpoint.job = Digest(digest).add(name).add(job);
  endpoint.place = Digest(endpoint.job).add(geteuid()).add(hydra_proxy());
  endpoint.source_of_ranks = environment_text("RANK_TABLE_FILE")
                                 ? " in the rank table (RANK_TABLE_FILE and RANK_ID)"
                                 : " in the rank table";
  endpoint.advice_on_repeats =
      "; if two jobs use this rank table, give each its own HCCL4PY_JOB_ID";
  if (server_count() == 1) return endpoint;
  if (!chosen_interface()) {
    endpoint.source_of_ranks +=
        ". The table has several servers, but only this machine was looked at; if the job spans "
        "others, set HCCL_SOCKET_IFNAME or HCCL_IF_IP on every rank";
    return endpoint;
  }

  const Entry& first = ranks.front();
  uint16_t port = first.host_port != 0 ? first.host_port : allowed_ports().front();
  if (port == 0) port = kDefaultPort;
  if (is_twin) port += kPortsOfHccl;
  // Tables often use a server's address as its name.
  endpoint.remote = parse_ip(first.host_ip.empty() ? first.server : first.host_ip, port);
  if (!endpoint.remote) {
    fail(HCCL_E_PARA,
         "the rank table spans servers, but the server of rank 0 has no usable host_ip (it is ",
         in_quotes(first.host_ip),
         "); add its IP address, or unset HCCL_IF_IP and HCCL_SOCKET_IFNAME to run on one machine");
  }
  endpoint.serving = Endpoint::Serving::kRankZero;
  const Secret secret = load_secret();
  endpoint.token = secret.token_for(endpoint.job);
  endpoint.advice_on_refusal = secret.advice;
  return endpoint;
}

std::string job_identity(uint64_t configured) {
  if (configured != 0) return std::to_string(configured);
  if (const auto job = environment_text("HCCL4PY_JOB_ID")) return *job;
  // Launchers nest, so every launcher's job name counts. A script may set MASTER_PORT alone, and
  // not on every machine.
  std::string job;
  for (const Launcher& launcher : kLaunchers) {
    if (const auto first = environment_text(launcher.job[0]))
      job += concat(*first, "/", environment_text(launcher.job[1]).value_or(""), "/");
  }
  return job;
}

}  // namespace hccl4py::engine
