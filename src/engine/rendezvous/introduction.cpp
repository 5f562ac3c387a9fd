#include "rendezvous/introduction.h"

#include <unistd.h>

#include <thread>

#include "rendezvous/client.h"
#include "rendezvous/secret.h"
#include "rendezvous/server.h"
#include "sockets/interface.h"
#include "sockets/socket.h"

namespace hccl4py::engine {
namespace {

constexpr Duration kLongestAttempt = 4s;

Endpoint endpoint_for(const Hccl4pyIntroduction& given) {
  const Digest job = Digest().add("introduction").add(given.job);
  Endpoint endpoint{.place = Digest(job).add(geteuid()),
                    .token = job,
                    .job = job,
                    .serving = Endpoint::Serving::kIntroduction,
                    .source_of_ranks = concat(" (", given.source, ")"),
                    .advice_on_repeats =
                        concat("; if they are of two jobs, give each its own ", given.jobSetting),
                    .job_settings = concat(given.jobSetting, ", ", given.portSetting),
                    .advice_on_port = concat("set ", given.portSetting)};
  if (given.ip == nullptr) return endpoint;
  endpoint.remote = parse_ip(given.ip, given.port);
  if (!endpoint.remote) fail(HCCL_E_PARA, in_quotes(given.ip), " is not an IP address");
  const Secret secret = load_secret();
  endpoint.token = secret.token_for(job);
  endpoint.advice_on_refusal = secret.advice;
  return endpoint;
}

// Changes `endpoint` to the local address at which rank 0 reaches its own server.
ServerLease serve(Endpoint& endpoint) {
  std::vector<Descriptor> listeners(1);
  // The server of a try that was interrupted takes a moment to end.
  for (const Instant end = Clock::now() + 500ms;; std::this_thread::sleep_for(10ms)) {
    listeners[0] = try_listen(endpoint.remote.value_or(endpoint.local()));
    if (listeners[0]) break;
    if (Clock::now() < end) continue;
    if (!endpoint.remote) fail(HCCL_E_PARA, "two processes are rank 0", endpoint.advice_on_repeats);
    fail(HCCL_E_PARA, describe(*endpoint.remote), " is taken on rank 0's machine; ",
         endpoint.advice_on_port);
  }
  if (std::exchange(endpoint.remote, std::nullopt)) {
    endpoint.place = Digest::random();
    listeners.push_back(try_listen(endpoint.local()));
  }
  return start_server(std::move(listeners), endpoint);
}

}  // namespace

std::string introduce(const Hccl4pyIntroduction& given) {
  Endpoint endpoint = endpoint_for(given);
  const ServerLease lease = given.rank == 0 ? serve(endpoint) : nullptr;
  const Duration limit = std::chrono::milliseconds(given.timeoutMs);
  bool is_admitted = false;
  InitDeadline deadline{.limit = {limit, given.setting}, .watch = {}};
  deadline.watch = [&] {
    if (!given.goesOn(given.argument)) fail(HCCL_E_UNAVAIL, "its init was interrupted");
    if (!is_admitted && given.rank != 0 &&
        Clock::now() - deadline.start > std::min(limit, kLongestAttempt))
      fail(HCCL_E_AGAIN, "nothing there answers");
  };
  RendezvousClient client(endpoint, given.size, given.rank, deadline);
  is_admitted = true;
  std::string entries;
  try {
    for (const std::string& entry : client.gather(given.entry)) entries += entry + "\n";
  } catch (const Error& error) {
    const bool is_rank_0s = error.peers().empty() || error.peers().front() == 0;
    if (error.result() != HCCL_E_REMOTE || !is_rank_0s || given.rank == 0) throw;
    fail(HCCL_E_AGAIN, "it came and left, and may be started again");
  }
  const char* const answer = given.answer(given.argument, entries.c_str());
  if (answer == nullptr) {
    const Error failure(HCCL_E_UNAVAIL, "its init failed");
    client.abandon(failure);
    throw Error(failure);
  }
  return client.gather(answer, true).front();
}

}  // namespace hccl4py::engine
