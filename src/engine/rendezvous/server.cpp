#include "rendezvous/server.h"

#include <poll.h>

#include <algorithm>
#include <deque>
#include <map>

#include "rendezvous/frames.h"
#include "rendezvous/socket.h"
#include "support/memory_file.h"
#include "support/settings.h"
#include "transport/topology.h"

namespace hccl4py::engine {
namespace {

// Connections that have not shown the token yet. When there are too many the oldest goes; a real
// guest says hello at once, and comes again if it is dropped.
constexpr size_t kMostStrangers = 128;
constexpr Duration kStrangerPatience = 10s;
// After a disagreement, guests who are slightly late still learn its cause.
constexpr Duration kLinger = 3s;

class Host {
 public:
  Host(std::vector<Descriptor> listeners, Invitation invitation)
      : listeners_(std::move(listeners)),
        invitation_(std::move(invitation)),
        closing_time_(Clock::now() + connect_limit().duration.value_or(Duration::zero())) {}

  void run() {
    while (!is_over()) {
      try {
        turn();
      } catch (const std::exception&) {
        adjourn(current_error());
      }
    }
  }

 private:
  struct Connection {
    Descriptor socket;
    bool is_local;
    bool is_own_process;
    Instant since;
    std::string buffer{};
    std::optional<Frame> share{};
  };

  // Once a guest is in, the guests' own limits end the meeting.
  bool is_over() const {
    return guests_.empty() && (listeners_.empty() || Clock::now() > closing_time_);
  }

  void turn() {
    std::vector<pollfd> watched;
    watched.reserve(guests_.size() + strangers_.size() + listeners_.size());
    for (const auto& [rank, guest] : guests_) watched.push_back({guest.socket.get(), POLLIN, 0});
    for (const Connection& stranger : strangers_)
      watched.push_back({stranger.socket.get(), POLLIN, 0});
    for (const Descriptor& listener : listeners_) watched.push_back({listener.get(), POLLIN, 0});
    poll(watched.data(), watched.size(), 500);

    size_t index = 0;
    for (auto& [rank, guest] : guests_) {
      if (watched[index++].revents != 0) hear(rank, guest);
    }
    for (Connection& stranger : std::exchange(strangers_, {})) meet(std::move(stranger));
    for (size_t i = 0; i < listeners_.size(); ++i) accept_from(i);
    if (size_ != 0 && absentees().empty()) gather();
    if (!guests_.empty() && warning_.is_due(Clock::now() - first_arrival_)) {
      StallWarning::print(concat("init has waited ", whole_seconds(Clock::now() - first_arrival_),
                                 " s for ", name_ranks(absentees())));
    }
  }

  void accept_from(size_t index) {
    for (size_t count = 0; count < kMostStrangers && index < listeners_.size(); ++count) {
      Descriptor socket = accept_connection(listeners_[index]);
      if (!socket) {
        if (errno != EMFILE || !wait_for(listeners_[index], POLLIN, 0s)) return;
        if (strangers_.empty()) {
          spare_ = {};
          fail_system(EMFILE, "accept a rank's connection");
        }
        strangers_.pop_front();
        continue;
      }
      const bool is_local = address_of(socket).family() == AF_UNIX;
      const Credentials credentials = is_local ? credentials_of(socket) : Credentials{true, false};
      if (credentials.is_same_user)
        meet({std::move(socket), is_local, credentials.is_same_process, Clock::now()});
    }
  }

  void meet(Connection stranger) {
    if (!receive_some(stranger.socket, stranger.buffer, sizeof(Hello) - stranger.buffer.size()))
      return;
    if (stranger.buffer.size() == sizeof(Hello)) {
      const auto hello = from_bytes<Hello>(stranger.buffer);
      stranger.buffer.clear();
      if (hello.protocol == kProtocol && hello.token == invitation_.token &&
          hello.rank < hello.size && hello.size <= kMaxRanks && !listeners_.empty()) {
        admit(hello, std::move(stranger));
      }
    } else if (Clock::now() - stranger.since < kStrangerPatience) {
      if (strangers_.size() == kMostStrangers) strangers_.pop_front();
      strangers_.push_back(std::move(stranger));
    }
  }

  void admit(const Hello& hello, Connection guest) {
    ++arrivals_;
    most_expected_ = std::max(most_expected_, hello.size);
    // The place must be free for the next meeting before anyone can leave this one.
    if (arrivals_ >= most_expected_) listeners_.clear();
    if (size_ == 0) {
      size_ = hello.size;
      first_arrival_ = Clock::now();
    }
    if (!verdict_ && hello.size != size_) {
      adjourn({HCCL_E_PARA, concat("the ranks disagree on their number: rank ",
                                   name(guests_.begin()->first), " gave nranks=", size_,
                                   ", but rank ", name(hello.rank), " gave nranks=", hello.size)});
    } else if (guests_.contains(hello.rank)) {
      adjourn({HCCL_E_PARA, concat("two callers joined as rank ", name(hello.rank),
                                   invitation_.advice_on_repeats)});
    }
    if (verdict_) {
      send_all(guest.socket, *verdict_);
    } else {
      send_all(guest.socket, Frame{Frame::kWelcome, 0, {}}.encode());
      guests_.emplace(hello.rank, std::move(guest));
    }
  }

  void hear(uint32_t rank, Connection& guest) {
    if (!receive_some(guest.socket, guest.buffer, kMostShareBytes)) {
      fail(HCCL_E_REMOTE, "rank ", name(rank), " died while the ranks were meeting");
    }
    while (auto frame = Frame::take(guest.buffer, kMostShareBytes)) {
      if (frame->kind == Frame::kFailure) fail(static_cast<HcclResult>(frame->code), frame->body);
      if (frame->kind == Frame::kGiveUp) {
        fail(HCCL_E_TIMEOUT, "init timed out on rank ", name(rank), " (", frame->body,
             "); missing: ", name_ranks(absentees()), " of ", size_);
      }
      if (guest.share || (frame->kind != Frame::kShare && frame->kind != Frame::kLastShare))
        fail_protocol();
      guest.share = std::move(frame);
    }
  }

  void gather() {
    std::vector<std::string> shares;
    bool is_last = false;
    for (auto& [rank, guest] : guests_) {
      const Frame share = *std::exchange(guest.share, std::nullopt);
      is_last |= share.kind == Frame::kLastShare;
      shares.push_back(share.body);
    }
    // Closed again before the next round, and so before a rank in this process locks it.
    const Descriptor file = std::exchange(is_first_round_, false)
                                ? create_memory_file("hccl4py-segment")
                                : Descriptor();
    tell_all(Frame{Frame::kGathered, 0, join_shares(shares)}.encode(), file);
    if (is_last) guests_.clear();
  }

  // This process may exit as soon as its own ranks have heard, so they hear last.
  void tell_all(const std::string& bytes, const Descriptor& file = {}) {
    for (const bool own : {false, true}) {
      for (const auto& [rank, guest] : guests_) {
        if (guest.is_own_process == own)
          send_all(guest.socket, bytes, file && guest.is_local ? &file : nullptr);
      }
    }
  }

  void adjourn(const Error& error) {
    if (verdict_ || (error.result() != HCCL_E_PARA && spare_)) listeners_.clear();
    verdict_ = Frame{Frame::kFailure, error.result(), error.what()}.encode();
    closing_time_ = Clock::now() + kLinger;
    tell_all(*verdict_);
    guests_.clear();
  }

  uint32_t name(uint32_t rank) const {
    return rank < invitation_.names.size() ? invitation_.names[rank] : rank;
  }

  std::vector<uint32_t> absentees() const {
    std::vector<uint32_t> absent;
    for (uint32_t rank = 0; rank < size_; ++rank) {
      const auto guest = guests_.find(rank);
      if (guest == guests_.end() || !guest->second.share) absent.push_back(name(rank));
    }
    return absent;
  }

  std::vector<Descriptor> listeners_;
  const Invitation invitation_;
  Instant closing_time_;
  // Given up when descriptors run out, so that the guests can still be told so.
  Descriptor spare_ = create_memory_file("hccl4py-spare");
  std::deque<Connection> strangers_;
  std::map<uint32_t, Connection> guests_;
  uint32_t size_ = 0;
  uint32_t arrivals_ = 0;
  uint32_t most_expected_ = 0;
  Instant first_arrival_;
  bool is_first_round_ = true;
  std::optional<std::string> verdict_;  // The encoded failure, once there is one.
  StallWarning warning_;
};

}  // namespace

void start_host(std::vector<Descriptor> listeners, const Invitation& invitation) {
  const auto host = std::make_shared<Host>(std::move(listeners), invitation);
  start_thread("hccl4py-meet", [host] { host->run(); }).detach();
}

}  // namespace hccl4py::engine
