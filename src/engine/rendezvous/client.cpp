#include "rendezvous/client.h"

#include <poll.h>

#include <algorithm>
#include <system_error>
#include <thread>

#include "rendezvous/handshake.h"
#include "rendezvous/server.h"
#include "sockets/interface.h"
#include "sockets/socket.h"

namespace hccl4py::engine {
namespace {

constexpr Duration kWatchInterval = 50ms;

[[noreturn]] void fail_used_up() {
  fail(HCCL_E_PARA,
       "root_info is used up: a root info serves one init, and lasts only while the process that "
       "made it lives, for at most HCCL_CONNECT_TIMEOUT. Get a new one for each communicator");
}

[[noreturn]] void fail_foreign(const Endpoint& endpoint) {
  if (endpoint.serving == Endpoint::Serving::kStanding) fail_used_up();
  if (!endpoint.remote) fail_protocol();
  fail(HCCL_E_UNAVAIL, "another program listens at ", describe(*endpoint.remote),
       ", where rank 0 should be; ", endpoint.advice_on_port);
}

}  // namespace

void InitDeadline::check() const {
  if (watch) watch();
  if (limit.duration && Clock::now() - start > *limit.duration) fail(HCCL_E_TIMEOUT, limit.setting);
}

// Brief at first, since the ranks of a job mostly start together.
void InitDeadline::sleep() const {
  std::this_thread::sleep_for(
      std::clamp<Duration>((Clock::now() - start) / 8, 100us, kWatchInterval));
}

RendezvousClient::RendezvousClient(const Endpoint& endpoint, uint32_t size, uint32_t rank,
                                   const InitDeadline& deadline)
    : size_(size),
      rank_(rank),
      member_(endpoint.rank_of(rank)),
      label_(endpoint.label_of(rank)),
      deadline_(deadline) {
  if (endpoint.serving == Endpoint::Serving::kRankZero && rank == 0) offer_to_serve(endpoint);
  for (;;) {
    if (endpoint.serving == Endpoint::Serving::kFirstClient) offer_to_serve(endpoint);
    if (try_connect(endpoint) && shake_hands(endpoint)) return;
    socket_ = {};
    if (endpoint.serving == Endpoint::Serving::kIntroduction) fail(HCCL_E_AGAIN, absence_);
    check_deadline(endpoint);
    deadline.sleep();
  }
}

void RendezvousClient::check_deadline(const Endpoint& endpoint) const {
  try {
    deadline_.check();
  } catch (const Error& reason) {
    if (reason.result() != HCCL_E_TIMEOUT) throw;
    const bool is_table = endpoint.serving == Endpoint::Serving::kRankZero;
    fail(HCCL_E_TIMEOUT, "init timed out on rank ", label_, " (", reason.what(),
         "); nobody admitted it", endpoint.remote ? " at " + describe(*endpoint.remote) : "",
         is_table ? ", where rank 0 should be, with the same table and job id" : "");
  }
}

void RendezvousClient::offer_to_serve(const Endpoint& endpoint) const {
  std::vector<Descriptor> listeners;
  listeners.push_back(try_listen(endpoint.remote.value_or(endpoint.local())));
  if (listeners.front()) {
    start_server(std::move(listeners), endpoint);
  } else if (endpoint.remote) {
    fail(HCCL_E_UNAVAIL, "rank ", label_, " cannot listen at ", describe(*endpoint.remote),
         ", which is taken; give each job its own host_port in the rank table");
  }
}

bool RendezvousClient::try_connect(const Endpoint& endpoint) {
  const bool is_standing = endpoint.serving == Endpoint::Serving::kStanding;
  buffer_.clear();
  socket_ = start_connection(endpoint.remote.value_or(endpoint.local()));
  int error_number = socket_ ? 0 : errno;
  if (socket_ && endpoint.remote) {
    while (!wait_for(socket_, POLLOUT, kWatchInterval)) check_deadline(endpoint);
    error_number = finish_connection(socket_);
  }
  if (is_standing && error_number == ECONNREFUSED) fail_used_up();
  // Rank 0's machine may be late, but waiting brings no route.
  const bool has_no_route = error_number == ENETUNREACH || error_number == EINVAL;
  if (endpoint.remote && (is_standing ? error_number != 0 : has_no_route)) {
    fail(HCCL_E_TCP_CONNECT, "cannot reach ",
         is_standing ? "the maker of root_info" : "rank 0's host_ip", " at ",
         describe(*endpoint.remote), ": ", std::generic_category().message(error_number));
  }
  if (error_number != 0 && error_number != ECONNREFUSED)
    absence_ = std::generic_category().message(error_number);
  if (error_number != 0) return false;
  if (!endpoint.remote && !credentials_of(socket_).is_same_user) {
    fail(HCCL_E_PARA, "the rendezvous belongs to another user; all ranks must run as the same one");
  }
  return true;
}

// False if the server has dropped the connection, or is of another job, which may soon be gone.
bool RendezvousClient::shake_hands(const Endpoint& endpoint) {
  Digest challenge = kNoChallenge;
  if (endpoint.remote) {
    const auto opening = unproven_frame(endpoint);
    if (!opening) return false;
    if (opening->kind != Frame::kChallenge || opening->body.size() != sizeof challenge)
      fail_foreign(endpoint);
    challenge = from_bytes<Digest>(opening->body);
    // That value would turn the signatures off.
    if (challenge == kNoChallenge) fail_foreign(endpoint);
  }
  const Hello hello = Hello::make(endpoint, challenge, size_, rank_);
  const auto answer = send_all(socket_, to_bytes(hello)) ? unproven_frame(endpoint) : std::nullopt;
  if (!answer) return false;
  if (answer->kind == Frame::kRefusal &&
      answer->code == static_cast<uint32_t>(Refusal::kOtherJob)) {
    if (endpoint.serving == Endpoint::Serving::kStanding) fail_used_up();
    absence_ = concat("the one there is of another job (", endpoint.job_settings, ")");
    return false;
  }
  if (answer->kind != Frame::kWelcome ||
      answer->body != to_bytes(hello.servers_proof(endpoint, challenge))) {
    fail(HCCL_E_PARA, "rank ", label_, " and the process",
         endpoint.remote ? " at " + describe(*endpoint.remote) : "",
         " that serves the rendezvous have different secrets. ", endpoint.advice_on_refusal);
  }
  outgoing_ = hello.signer_for(Direction::kToServer, endpoint, challenge);
  incoming_ = hello.signer_for(Direction::kToClient, endpoint, challenge);
  if (endpoint.serving == Endpoint::Serving::kStanding && !endpoint.labels.empty()) {
    const std::string labels(reinterpret_cast<const char*>(endpoint.labels.data()),
                             std::span(endpoint.labels).size_bytes());
    send({Frame::kLabels, 0, labels});
  }
  return true;
}

// None at the end of the stream.
std::optional<Frame> RendezvousClient::unproven_frame(const Endpoint& endpoint) {
  for (;;) {
    try {
      if (auto frame = Frame::take(buffer_, sizeof(Mac))) return frame;
    } catch (const Error&) {
      fail_foreign(endpoint);
    }
    check_deadline(endpoint);
    if (wait_for(socket_, POLLIN, kWatchInterval) && !receive_some(socket_, buffer_, SIZE_MAX))
      return std::nullopt;
  }
}

Duration RendezvousClient::round_trip() const { return round_trip_of(socket_); }

void RendezvousClient::send(const Frame& frame) { send_all(socket_, outgoing_.sign(frame)); }

std::vector<std::string> RendezvousClient::gather(const std::string& share, bool is_last) {
  // If this fails, the server's reason is waiting to be read.
  send({is_last ? Frame::kLastShare : Frame::kShare, 0, share});
  const auto answer = next_frame();
  if (!answer)
    fail(HCCL_E_REMOTE,
         "the process that served the rendezvous (the maker of root_info, or the first rank to "
         "come) died");
  if (answer->kind != Frame::kGathered) fail_protocol();
  return split_shares(answer->body, size_);
}

std::optional<Frame> RendezvousClient::take_frame() {
  auto frame = incoming_.take(buffer_, (size_ + 1) * (kMostShareBytes + sizeof(uint32_t)));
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
  send({Frame::kGiveUp, 0, reason.what()});
  const Instant deadline = Clock::now() + 1s;
  while (Clock::now() < deadline && receive_some(socket_, buffer_, SIZE_MAX)) {
    while (take_frame()) {
    }
    wait_for(socket_, POLLIN, kWatchInterval);
  }
  fail(HCCL_E_TIMEOUT, "init timed out on rank ", label_, " (", reason.what(),
       "); the process that serves the rendezvous does not answer");
}

void RendezvousClient::check() {
  if (!receive_some(socket_, buffer_, SIZE_MAX))
    fail(HCCL_E_REMOTE, "the process that served the rendezvous died");
  if (take_frame()) fail_protocol();
}

void RendezvousClient::abandon(const Error& error) {
  send(Frame::of(as_seen_by_peers(error, member_, label_)));
}

}  // namespace hccl4py::engine
