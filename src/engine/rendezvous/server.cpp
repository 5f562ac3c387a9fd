#include "rendezvous/server.h"

#include <poll.h>

#include <algorithm>
#include <deque>
#include <map>

#include "rendezvous/handshake.h"
#include "sockets/socket.h"
#include "support/memory_file.h"
#include "support/settings.h"
#include "transport/topology.h"

namespace hccl4py::engine {
namespace {

// Connections that have proved nothing yet. When there are too many, newcomers wait in the backlog
// until the oldest has had its time to answer. A real client comes again if it is dropped.
constexpr size_t kMostUnauthenticated = 128;
constexpr Duration kAnswerTime = 250ms;
constexpr Duration kAuthenticationTime = 10s;
// After a disagreement, clients who are slightly late still learn its cause.
constexpr Duration kLinger = 3s;
// An introduction also serves jobs on NPUs, which may be larger than the engine's own.
constexpr uint32_t kMostIntroduced = 65536;

class Server {
 public:
  Server(std::vector<Descriptor> listeners, Endpoint endpoint, const ServerLease& lease)
      : listeners_(std::move(listeners)),
        endpoint_(std::move(endpoint)),
        lease_(lease),
        end_(Clock::now() + connect_limit().duration.value_or(Duration::zero())) {}

  void run() {
    while (!is_over()) {
      try {
        serve();
      } catch (const std::exception&) {
        fail_all(current_error());
      }
    }
  }

 private:
  struct Connection {
    Descriptor socket;
    bool is_local;
    bool is_own_process;
    Instant since;
    Digest challenge;
    std::string buffer{};
    std::optional<Frame> share{};
    Signer incoming{};
    Signer outgoing{};
  };

  bool is_introduction() const { return endpoint_.serving == Endpoint::Serving::kIntroduction; }

  // Once a client is in, the clients' own limits end the rendezvous.
  bool is_over() const {
    if (is_introduction() && lease_.expired() && !clients_.contains(0)) return true;
    return clients_.empty() && (listeners_.empty() || Clock::now() > end_);
  }

  void serve() {
    std::vector<pollfd> watched;
    watched.reserve(clients_.size() + unauthenticated_.size() + listeners_.size());
    for (const auto& [rank, client] : clients_) watched.push_back({client.socket.get(), POLLIN, 0});
    for (const Connection& connection : unauthenticated_)
      watched.push_back({connection.socket.get(), POLLIN, 0});
    const bool is_accepting = has_room();
    for (const Descriptor& listener : listeners_) {
      if (is_accepting) watched.push_back({listener.get(), POLLIN, 0});
    }
    poll(watched.data(), watched.size(), is_accepting ? 200 : 20);

    size_t index = 0;
    for (auto& [rank, client] : clients_) {
      if (watched[index++].revents != 0) read_from(rank, client);
    }
    for (Connection& connection : std::exchange(unauthenticated_, {}))
      authenticate(std::move(connection));
    for (size_t i = 0; i < listeners_.size(); ++i) accept_from(i);
    if (size_ != 0 && absentees().empty()) gather();
    if (!clients_.empty() && warning_.is_due(Clock::now() - first_arrival_)) {
      warn(concat("init has waited ", whole_seconds(Clock::now() - first_arrival_),
                  is_introduction() ? " s; missing: " : " s for ",
                  name_ranks(absentees(&Endpoint::label_of)), endpoint_.source_of_ranks));
    }
  }

  bool has_room() const {
    return unauthenticated_.size() < kMostUnauthenticated ||
           Clock::now() - unauthenticated_.front().since > kAnswerTime;
  }

  void accept_from(size_t index) {
    for (size_t count = 0; count < kMostUnauthenticated && index < listeners_.size() && has_room();
         ++count) {
      Descriptor socket = accept_connection(listeners_[index]);
      if (!socket) {
        if (errno != EMFILE || !wait_for(listeners_[index], POLLIN, 0s)) return;
        if (unauthenticated_.empty()) {
          spare_ = {};
          fail_system(EMFILE, "accept a rank's connection");
        }
        unauthenticated_.pop_front();
        continue;
      }
      const bool is_local = address_of(socket).family() == AF_UNIX;
      const Credentials credentials = is_local ? credentials_of(socket) : Credentials{true, false};
      if (!credentials.is_same_user) continue;
      const Digest challenge = is_local ? kNoChallenge : Digest::random();
      if (!is_local) send_all(socket, Frame{Frame::kChallenge, 0, to_bytes(challenge)}.encode());
      authenticate(
          {std::move(socket), is_local, credentials.is_same_process, Clock::now(), challenge});
    }
  }

  void authenticate(Connection connection) {
    if (!receive_some(connection.socket, connection.buffer,
                      sizeof(Hello) - connection.buffer.size()))
      return;
    if (connection.buffer.size() == sizeof(Hello)) {
      const auto hello = from_bytes<Hello>(connection.buffer);
      connection.buffer.clear();
      if (hello.protocol != kProtocol || hello.job != endpoint_.job) {
        refuse(connection, Refusal::kOtherJob);
      } else if (!hello.is_proven(endpoint_, connection.challenge)) {
        refuse(connection, Refusal::kOtherSecret);
        note_other_secret(hello);
      } else if (hello.rank < hello.size &&
                 hello.size <= (is_introduction() ? kMostIntroduced : kMaxRanks) &&
                 !listeners_.empty()) {
        admit(hello, std::move(connection));
      }
    } else if (Clock::now() - connection.since < kAuthenticationTime) {
      if (unauthenticated_.size() == kMostUnauthenticated) unauthenticated_.pop_front();
      unauthenticated_.push_back(std::move(connection));
    }
  }

  void refuse(const Connection& connection, Refusal reason) {
    send_all(connection.socket, Frame{Frame::kRefusal, static_cast<uint32_t>(reason), {}}.encode());
  }

  // The process may be a stranger, so the wait goes on.
  void note_other_secret(const Hello& hello) {
    if (!refusal_.empty()) return;
    refusal_ = concat(
        "a process that came as rank ", name(hello.rank),
        " was refused, since it and the rank that serves the rendezvous have different secrets. ",
        endpoint_.advice_on_refusal);
    warn("in init, " + refusal_);
  }

  void admit(const Hello& hello, Connection client) {
    ++arrivals_;
    most_expected_ = std::max(most_expected_, hello.size);
    // The place must be free for the next rendezvous before anyone can leave this rendezvous.
    if (arrivals_ >= most_expected_) listeners_.clear();
    if (size_ == 0) {
      size_ = hello.size;
      first_arrival_ = Clock::now();
    }
    if (!failure_ && hello.size != size_) {
      fail_all({HCCL_E_PARA,
                concat("the ranks disagree on their number: rank ", name(clients_.begin()->first),
                       " gave nranks=", size_, ", but rank ", name(hello.rank),
                       " gave nranks=", hello.size),
                {endpoint_.rank_of(clients_.begin()->first), endpoint_.rank_of(hello.rank)}});
    } else if (clients_.contains(hello.rank)) {
      fail_all(
          {HCCL_E_PARA,
           concat(is_introduction() ? "two processes are rank " : "two callers joined as rank ",
                  name(hello.rank), endpoint_.advice_on_repeats),
           {endpoint_.rank_of(hello.rank)}});
    }
    const Frame welcome{Frame::kWelcome, 0,
                        to_bytes(hello.servers_proof(endpoint_, client.challenge))};
    client.incoming = hello.signer_for(Direction::kToServer, endpoint_, client.challenge);
    client.outgoing = hello.signer_for(Direction::kToClient, endpoint_, client.challenge);
    send_all(client.socket, welcome.encode() + (failure_ ? client.outgoing.sign(*failure_) : ""));
    if (!failure_) clients_.emplace(hello.rank, std::move(client));
  }

  void read_from(uint32_t rank, Connection& client) {
    if (!receive_some(client.socket, client.buffer, kMostShareBytes)) {
      blame({endpoint_.rank_of(rank)}, HCCL_E_REMOTE, "rank ", name(rank),
            " died during the rendezvous");
    }
    while (auto frame = client.incoming.take(client.buffer, kMostShareBytes)) {
      if (frame->kind == Frame::kFailure) throw frame->failure();
      if (frame->kind == Frame::kGiveUp) {
        blame(absentees(), HCCL_E_TIMEOUT, "init timed out on rank ", name(rank), " (", frame->body,
              "); ", refusal_, refusal_.empty() ? "" : "; ",
              "missing: ", name_ranks(absentees(&Endpoint::label_of)), " of ", size_,
              is_introduction() ? "" : endpoint_.source_of_ranks);
      }
      if (frame->kind == Frame::kLabels) {
        endpoint_.labels.resize(frame->body.size() / sizeof(uint32_t));
        frame->body.copy(reinterpret_cast<char*>(endpoint_.labels.data()),
                         std::span(endpoint_.labels).size_bytes());
        continue;
      }
      if (client.share || (frame->kind != Frame::kShare && frame->kind != Frame::kLastShare))
        fail_protocol();
      client.share = std::move(frame);
    }
  }

  void gather() {
    std::vector<std::string> shares;
    bool is_last = false;
    for (auto& [rank, client] : clients_) {
      const Frame share = *std::exchange(client.share, std::nullopt);
      is_last |= share.kind == Frame::kLastShare;
      shares.push_back(share.body);
    }
    // Closed again before the next round, and so before a rank in this process locks the file.
    const Descriptor file = std::exchange(is_first_round_, false) && !is_introduction()
                                ? create_memory_file("hccl4py-segment")
                                : Descriptor();
    tell_all(Frame{Frame::kGathered, 0, join_shares(shares)}, file);
    if (is_last) clients_.clear();
  }

  // This process may exit as soon as its own ranks have heard, so they hear last.
  void tell_all(const EncodedFrame& frame, const Descriptor& file = {}) {
    for (const bool own : {false, true}) {
      for (auto& [rank, client] : clients_) {
        if (client.is_own_process == own)
          send_all(client.socket, client.outgoing.sign(frame),
                   file && client.is_local ? &file : nullptr);
      }
    }
  }

  void fail_all(const Error& error) {
    // An introduction may be tried again at once, at the same address.
    if (failure_ || is_introduction() || (error.result() != HCCL_E_PARA && spare_))
      listeners_.clear();
    failure_ = Frame::of(error);
    end_ = Clock::now() + kLinger;
    tell_all(*failure_);
    clients_.clear();
  }

  uint32_t name(uint32_t rank) const { return endpoint_.label_of(rank); }

  std::vector<uint32_t> absentees(decltype(&Endpoint::rank_of) number = &Endpoint::rank_of) const {
    std::vector<uint32_t> absent;
    for (uint32_t rank = 0; rank < size_; ++rank) {
      const auto client = clients_.find(rank);
      if (client == clients_.end() || !client->second.share)
        absent.push_back((endpoint_.*number)(rank));
    }
    return absent;
  }

  std::vector<Descriptor> listeners_;
  Endpoint endpoint_;
  std::weak_ptr<const void> lease_;
  Instant end_;
  // Given up when descriptors run out, so that the clients can still be told so.
  Descriptor spare_ = create_memory_file("hccl4py-spare");
  std::deque<Connection> unauthenticated_;
  std::map<uint32_t, Connection> clients_;
  uint32_t size_ = 0;
  uint32_t arrivals_ = 0;
  uint32_t most_expected_ = 0;
  Instant first_arrival_;
  bool is_first_round_ = true;
  std::string refusal_;  // Of the first process with another secret.
  std::optional<Frame> failure_;
  StallWarning warning_;
};

}  // namespace

ServerLease start_server(std::vector<Descriptor> listeners, const Endpoint& endpoint) {
  ServerLease lease = std::make_shared<char>();
  const auto server = std::make_shared<Server>(std::move(listeners), endpoint, lease);
  start_thread("hccl4py-server", [server] { server->run(); }).detach();
  return lease;
}

}  // namespace hccl4py::engine
