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

void Patience::check() const {
  if (watch) watch();
  if (limit.duration && Clock::now() - start > *limit.duration) fail(HCCL_E_TIMEOUT, limit.setting);
}

// Brief at first, since the ranks of a job mostly start together.
void Patience::pause() const {
  check();
  std::this_thread::sleep_for(
      std::clamp<Duration>((Clock::now() - start) / 8, 100us, kWatchInterval));
}

Guest::Guest(const Invitation& invitation, uint32_t size, uint32_t rank, const Patience& patience)
    : size_(size),
      rank_(rank),
      name_(invitation.names.empty() ? rank : invitation.names[rank]),
      patience_(patience) {
  const bool is_standing = invitation.hosting == Invitation::Hosting::kStanding;
  if (invitation.hosting == Invitation::Hosting::kRankZero && rank == 0) offer_to_host(invitation);
  for (int attempt = 1;; ++attempt) {
    if (invitation.hosting == Invitation::Hosting::kFirstGuest) offer_to_host(invitation);
    if (knock(invitation)) return;
    // A standing host that drops a guest time after time does not know its token.
    if (is_standing && attempt == 20) fail_used_up();
    try {
      patience.pause();
    } catch (const Error& reason) {
      if (reason.result() != HCCL_E_TIMEOUT) throw;
      fail(HCCL_E_TIMEOUT, "init timed out on rank ", name_, " (", reason.what(),
           "); nobody admitted it",
           invitation.remote ? concat(" at ", describe(*invitation.remote),
                                      ", where rank 0 should be, with the same table and job id")
                             : "");
    }
  }
}

void Guest::offer_to_host(const Invitation& invitation) const {
  std::vector<Descriptor> listeners;
  listeners.push_back(try_listen(invitation.remote.value_or(invitation.local())));
  if (listeners.front()) {
    start_host(std::move(listeners), invitation);
  } else if (invitation.remote) {
    fail(HCCL_E_UNAVAIL, "rank ", name_, " cannot listen at ", describe(*invitation.remote),
         ", which is taken; give each job its own host_port in the rank table");
  }
}

bool Guest::knock(const Invitation& invitation) {
  const bool is_standing = invitation.hosting == Invitation::Hosting::kStanding;
  buffer_.clear();
  socket_ = start_connection(invitation.remote.value_or(invitation.local()));
  int error_number = socket_ ? 0 : errno;
  if (socket_ && invitation.remote) {
    try {
      while (!wait_for(socket_, POLLOUT, kWatchInterval)) patience_.check();
    } catch (const Error& reason) {
      if (reason.result() != HCCL_E_TIMEOUT) throw;
      fail(HCCL_E_TIMEOUT, "init timed out on rank ", name_, " (", reason.what(),
           "); no answer from ", describe(*invitation.remote));
    }
    socklen_t length = sizeof error_number;
    getsockopt(socket_.get(), SOL_SOCKET, SO_ERROR, &error_number, &length);
  }
  if (is_standing && error_number == ECONNREFUSED) fail_used_up();
  if (is_standing && error_number != 0 && invitation.remote) {
    fail(HCCL_E_TCP_CONNECT, "cannot reach the maker of root_info at ",
         describe(*invitation.remote), ": ", std::generic_category().message(error_number));
  }
  if (error_number != 0) return false;
  if (!invitation.remote && !credentials_of(socket_).is_same_user) {
    fail(HCCL_E_PARA, "the meeting belongs to another user; all ranks must run as the same one");
  }
  if (!send_all(socket_, to_bytes(Hello{kProtocol, invitation.token, size_, rank_}))) return false;
  const auto answer = next_frame();
  if (answer && answer->kind != Frame::kWelcome) fail_protocol();
  return answer.has_value();
}

std::vector<std::string> Guest::gather(const std::string& share, bool is_last) {
  // If this fails, the host's reason is waiting to be read.
  send_all(socket_, Frame{is_last ? Frame::kLastShare : Frame::kShare, 0, share}.encode());
  const auto answer = next_frame();
  if (!answer)
    fail(HCCL_E_REMOTE,
         "the process that hosted the ranks' meeting (the maker of root_info, or the first rank to "
         "come) died");
  if (answer->kind != Frame::kGathered) fail_protocol();
  return split_shares(answer->body, size_);
}

std::optional<Frame> Guest::take_frame() {
  auto frame = Frame::take(buffer_, (size_ + 1) * (kMostShareBytes + sizeof(uint32_t)));
  if (frame && frame->kind == Frame::kFailure)
    fail(static_cast<HcclResult>(frame->code), frame->body);
  return frame;
}

// None at the end of the stream.
std::optional<Frame> Guest::next_frame() {
  for (;;) {
    if (auto frame = take_frame()) return frame;
    try {
      patience_.check();
    } catch (const Error& reason) {
      give_up(reason);
    }
    if (wait_for(socket_, POLLIN, kWatchInterval) &&
        !receive_some(socket_, buffer_, SIZE_MAX, &file_))
      return std::nullopt;
  }
}

void Guest::give_up(const Error& reason) {
  if (reason.result() != HCCL_E_TIMEOUT) {
    abandon(reason);
    throw reason;
  }
  // Only the host knows who is missing.
  send_all(socket_, Frame{Frame::kGiveUp, 0, reason.what()}.encode());
  const Instant deadline = Clock::now() + 1s;
  while (Clock::now() < deadline && receive_some(socket_, buffer_, SIZE_MAX)) {
    while (take_frame()) {
    }
    wait_for(socket_, POLLIN, kWatchInterval);
  }
  fail(HCCL_E_TIMEOUT, "init timed out on rank ", name_, " (", reason.what(),
       "); the process that hosts the meeting does not answer");
}

void Guest::check() {
  if (!receive_some(socket_, buffer_, SIZE_MAX))
    fail(HCCL_E_REMOTE, "the process that hosted the ranks' meeting died");
  if (take_frame()) fail_protocol();
}

void Guest::abandon(const Error& error) {
  const Error told = as_seen_by_peers(error, name_);
  send_all(socket_, Frame{Frame::kFailure, told.result(),
                          std::string(told.what()).substr(0, kMostShareBytes)}
                        .encode());
}

}  // namespace hccl4py::engine
