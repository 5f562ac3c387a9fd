// The connection to one node.
#pragma once

#include <ucp/api/ucp.h>

#include <vector>

#include "transport/net/wire.h"

namespace hccl4py::engine {

// The ids of the active messages. The header of the last two is the sender's node.
enum MessageId : uint8_t { kData = 1, kRequestToSend, kClearToSend };

// UCX's own handshake, wireup, starts with the first send that may not complete at once. UCX 1.13
// aborts the process if a connection ends while a wireup message is queued on it. So wireup starts
// only when both ends are connected and idle, and nothing has to queue:
//   1. An endpoint holds its messages back, and sends kRequestToSend once it is connected.
//   2. The other node connects too, and then starts wireup with its kClearToSend.
// UCX's callbacks point to it, so it must outlive the worker.
class Endpoint {
 public:
  struct Message {
    std::span<const std::byte> prefix;
    std::span<const std::byte> payload;
    void* cookie;
  };

  Endpoint(Wire::Listener& listener, uint32_t self, uint32_t node)
      : listener_(listener), self_(self), node_(node) {}
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;

  void connect(ucp_worker_h worker, std::string_view address);
  // Needs nothing from the other node.
  void close(ucp_worker_h worker);
  void send(const Message& message);

  void on_handshake(MessageId id) { (id == kClearToSend ? is_cleared_ : is_requested_) = true; }
  // Takes the handshake's next step, if it is due, and returns whether it was.
  bool advance();
  bool is_opening() const { return state_ < State::kOpen; }

 private:
  enum class State : uint8_t { kConnecting, kConnected, kRequesting, kOpen, kEnded };
  struct Pending {
    Endpoint* endpoint;
    void* cookie;
  };

  void send_handshake(MessageId id, uint32_t attributes);
  void release_held(State next);
  void fail();
  static void on_flushed(void* request, ucs_status_t status, void* endpoint);
  static void on_sent(void* request, ucs_status_t status, void* pending);

  Wire::Listener& listener_;
  const uint32_t self_;
  const uint32_t node_;
  ucp_ep_h handle_ = nullptr;
  State state_ = State::kConnecting;
  bool is_requested_ = false;
  bool is_cleared_ = false;
  std::vector<Message> held_;
};

}  // namespace hccl4py::engine
