// The connection to one node.
#pragma once

#include <ucp/api/ucp.h>

#include <deque>

#include "session.h"

namespace hccl4py::engine {

// The ids of the active messages.
enum MessageId : uint8_t { kData = 1, kRequestToSend, kClearToSend };

// The header of kRequestToSend and kClearToSend.
struct Sender {
  uint64_t job;
  uint64_t node;
};

// UCX's own handshake, wireup, starts with the first send that misses its path for short messages.
// UCX 1.13 aborts the process if a connection ends while a wireup message is queued on it. So
// wireup starts only when both ends are connected and idle, and nothing has to queue:
//   1. An endpoint holds its messages back, and sends kRequestToSend once it is connected.
//   2. The other node connects too, and then starts wireup with its kClearToSend.
//   3. Each sends what it has held. If both have requested, each clears the other first.
// An Endpoint must outlive the worker, which calls it back.
class Endpoint {
 public:
  Endpoint(Wire::Listener& listener, BufferPool& pool, Sender self, Node node)
      : listener_(listener), pool_(pool), self_(self), node_(node) {}
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;

  void connect(ucp_worker_h worker, std::string_view address);
  // Needs nothing from the other node.
  void close(ucp_worker_h worker);
  // The payload is `owned`, or if that is empty, `borrowed` until this returns.
  void send(const Record& record, ByteView borrowed, Buffer owned);
  size_t unsent_bytes() const { return unsent_bytes_; }
  // Null unless the endpoint is open.
  ucp_ep_h open_handle() const { return state_ == State::kOpen ? handle_ : nullptr; }

  void on_handshake(MessageId id);
  bool can_advance() const;
  // Takes one step towards being open, if it can, and returns whether it did.
  bool advance();
  bool is_opening() const { return state_ < State::kOpen; }

 private:
  enum class State : uint8_t { kConnecting, kConnected, kHandshaking, kOpen, kEnded };
  // A message that UCX did not take at once. It counts as unsent for as long as it lives.
  struct Pending {
    Pending(Endpoint& owner, const Record& its_record, Buffer its_payload);
    Pending(const Pending&) = delete;
    Pending& operator=(const Pending&) = delete;
    ~Pending();

    Endpoint& endpoint;
    const Record record;
    const Buffer payload;
  };

  void* start_sending(const Record& record, ByteView payload, ucp_request_param_t& params);
  void transmit(std::unique_ptr<Pending> message);
  void send_handshake(MessageId id, uint32_t attributes);
  void end();
  void fail();
  static void on_flushed(void* request, ucs_status_t status, void* endpoint);
  static void on_handshake_sent(void* request, ucs_status_t status, void* endpoint);
  static void on_sent(void* request, ucs_status_t status, void* pending);

  Wire::Listener& listener_;
  BufferPool& pool_;
  const Sender self_;
  const Node node_;
  ucp_ep_h handle_ = nullptr;
  State state_ = State::kConnecting;
  bool owes_clearance_ = false;
  bool awaits_clearance_ = false;
  int unsent_handshakes_ = 0;
  size_t unsent_bytes_ = 0;
  std::deque<std::unique_ptr<Pending>> held_;
};

}  // namespace hccl4py::engine
