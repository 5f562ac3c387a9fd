#include "rendezvous/client.h"

#include <poll.h>

#include <algorithm>
#include <system_error>
#include <thread>

#include "rendezvous/interface.h"
#include "rendezvous/server.h"
#include "rendezvous/socket.h"

namespace hccl4py::engine {
namespace {

constexpr Duration kWatchInterval = 50ms;

[[noreturn]] void fail_used_up() {
  fail(HCCL_E_PARA,
       "root_info is used up: a root info serves one init, and lasts only while the process that "
       "made it lives, for at most HCCL_CONNECT_TIMEOUT. Get a new one for each communicator");
}

}  // namespace

void InitDeadline::check() const {
  if (watch) watch();
  if (limit.duration && Clock::now() - start > *limit.duration) fail(HCCL_E_TIMEOUT, limit.setting);
}

// Brief at first, since the ranks of a job mostly start together.
void InitDeadline::pause() const {
  check();
  std::this_thread::sleep_for(
      std::clamp<Duration>((Clock::now() - start) / 8, 100us, kWatchInterval));
}

RendezvousClient::RendezvousClient(const Endpoint& endpoint, uint32_t size, uint32_t rank,
                                   const InitDeadline& deadline)
    : size_(size),
      rank_(rank),
      name_(endpoint.names.empty() ? rank : endpoint.names[rank]),
      deadline_(deadline) {
  const bool is_standing = endpoint.serving == Endpoint::Serving::kStanding;
  if (endpoint.serving == Endpoint::Serving::kRankZero && rank == 0) offer_to_serve(endpoint);
  for (int attempt = 1;; ++attempt) {
    if (endpoint.serving == Endpoint::Serving::kFirstClient) offer_to_serve(endpoint);
    if (try_connect(endpoint)) return;
    // A standing server that drops a client time after time does not know its token.
    if (is_standing && attempt == 20) fail_used_up();
    try {
      deadline.pause();
    } catch (const Error& reason) {
      if (reason.result() != HCCL_E_TIMEOUT) throw;
      fail(HCCL_E_TIMEOUT, "init timed out on rank ", name_, " (", reason.what(),
           "); nobody admitted it",
           endpoint.remote ? concat(" at ", describe(*endpoint.remote),
                                    ", where rank 0 should be, with the same table and job id")
                           : "");
    }
  }
}

void RendezvousClient::offer_to_serve(const Endpoint& endpoint) const {
  std::vector<Descriptor> listeners;
  listeners.push_back(try_listen(endpoint.remote.value_or(endpoint.local())));
  if (listeners.front()) {
    start_server(std::move(listeners), endpoint);
  } else if (endpoint.remote) {
    fail(HCCL_E_UNAVAIL, "rank ", name_, " cannot listen at ", describe(*endpoint.remote),
         ", which is taken; give each job its own host_port in the rank table");
  }
}

bool RendezvousClient::try_connect(const Endpoint& endpoint) {
  const bool is_standing = endpoint.serving == Endpoint::Serving::kStanding;
  buffer_.clear();
  socket_ = start_connection(endpoint.remote.value_or(endpoint.local()));
  int error_number = socket_ ? 0 : errno;
  if (socket_ && endpoint.remote) {
    try {
      while (!wait_for(socket_, POLLOUT, kWatchInterval)) deadline_.check();
    } catch (const Error& reason) {
      if (reason.result() != HCCL_E_TIMEOUT) throw;
      fail(HCCL_E_TIMEOUT, "init timed out on rank ", name_, " (", reason.what(),
           "); no answer from ", describe(*endpoint.remote));
    }
    socklen_t length = sizeof error_number;
    getsockopt(socket_.get(), SOL_SOCKET, SO_ERROR, &error_number, &length);
  }
  if (is_standing && error_number == ECONNREFUSED) fail_used_up();
  if (is_standing && error_number != 0 && endpoint.remote) {
    fail(HCCL_E_TCP_CONNECT, "cannot reach the maker of root_info at ", describe(*endpoint.remote),
         ": ", std::generic_category().message(error_number));
  }
  if (error_number != 0) return false;
  if (!endpoint.remote && !credentials_of(socket_).is_same_user) {
    fail(HCCL_E_PARA, "the rendezvous belongs to another user; all ranks must run as the same one");
  }
  if (!send_all(socket_, to_bytes(Hello{kProtocol, endpoint.token, size_, rank_}))) return false;
  const auto answer = next_frame();
  if (answer && answer->kind != Frame::kWelcome) fail_protocol();
  return answer.has_value();
}

std::vector<std::string> RendezvousClient::gather(const std::string& share, bool is_last) {
  // If this fails, the server's reason is waiting to be read.
  send_all(socket_, Frame{is_last ? Frame::kLastShare : Frame::kShare, 0, share}.encode());
  const auto answer = next_frame();
  if (!answer)
    fail(HCCL_E_REMOTE,
         "the process that served the rendezvous (the maker of root_info, or the first rank to "
         "come) died");
  if (answer->kind != Frame::kGathered) fail_protocol();
  return split_shares(answer->body, size_);
}

std::optional<Frame> RendezvousClient::take_frame() {
  auto frame = Frame::take(buffer_, (size_ + 1) * (kMostShareBytes + sizeof(uint32_t)));
  if (frame && frame->kind == Frame::kFailure) throw frame->failure();
  return frame;
}

// None at the end of the stream.
std::optional<Frame> RendezvousClient::next_frame() {
  for (;;) {
    if (auto frame = take_frame()) return frame;
    try {
      deadline_.check();
    } catch (const Error& reason) {
      give_up(reason);
    }
    if (wait_for(socket_, POLLIN, kWatchInterval) &&
        !receive_some(socket_, buffer_, SIZE_MAX, &file_))
      return std::nullopt;
  }
}

void RendezvousClient::give_up(const Error& reason) {
  if (reason.result() != HCCL_E_TIMEOUT) {
    abandon(reason);
    throw reason;
  }
  // Only the server knows who is missing.
  send_all(socket_, Frame{Frame::kGiveUp, 0, reason.what()}.encode());
  const Instant deadline = Clock::now() + 1s;
  while (Clock::now() < deadline && receive_some(socket_, buffer_, SIZE_MAX)) {
    while (take_frame()) {
    }
    wait_for(socket_, POLLIN, kWatchInterval);
  }
  fail(HCCL_E_TIMEOUT, "init timed out on rank ", name_, " (", reason.what(),
       "); the process that serves the rendezvous does not answer");
}

void RendezvousClient::check() {
  if (!receive_some(socket_, buffer_, SIZE_MAX))
    fail(HCCL_E_REMOTE, "the process that served the rendezvous died");
  if (take_frame()) fail_protocol();
}

void RendezvousClient::abandon(const Error& error) {
  send_all(socket_, Frame::of(as_seen_by_peers(error, name_)).encode());
}

}  // namespace hccl4py::engine
