// The seam between the engine and its optional network module. The module needs no symbol of the
// engine, and is always built together with it.
#pragma once

#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <string>

#include "transport/net/buffer_pool.h"

namespace hccl4py::engine {

// A node is a rank of the communicator that made the network.
using Node = uint32_t;

// Messages between nodes, each delivered once and in order. Not thread-safe. Failures are
// std::runtime_error.
class Wire {
 public:
  using Prefix = std::array<std::byte, 64>;

  // Called from inside progress, and on_broken from inside send too. A listener must not call the
  // wire.
  class Listener {
   public:
    virtual void on_message(Node from, const Prefix& prefix, Buffer payload) = 0;
    // No more messages will pass.
    virtual void on_broken(Node node) noexcept = 0;
    // The same, because a message in the node's name has failed authentication.
    virtual void on_forged(Node node) noexcept = 0;

   protected:
    ~Listener() = default;
  };

  struct Options {
    const char* interface;
    const sockaddr* address;  // One of the interface's.
    Node node;
    uint64_t job;                       // Public. A message with another job's number is dropped.
    std::span<const std::byte> secret;  // Empty turns encryption off.
    BufferPool& pool;
  };

  Wire() = default;
  Wire(const Wire&) = delete;
  Wire& operator=(const Wire&) = delete;
  virtual ~Wire() = default;

  virtual std::string address() = 0;
  virtual void learn_addresses(std::vector<std::string> addresses) = 0;
  // Whether either node has begun to connect, which its first message to the other does.
  virtual bool is_in_contact(Node node) const = 0;
  // Keeps no pointer to the prefix or the payload.
  virtual void send(Node node, const Prefix& prefix, std::span<const std::byte> payload) = 0;
  // The bytes of the prefixes and payloads that still need a call of progress.
  virtual size_t unsent_bytes(Node node) const = 0;
  // Whether anything happened.
  virtual bool progress() = 0;
  // A descriptor that becomes readable when there is progress to make, or -1 if there is some now.
  virtual int arm() = 0;
  // What the connections so far run on, such as "tcp on eth0".
  virtual std::string transports() const = 0;
};

using OpenWire = Wire* (*)(const Wire::Options& options, Wire::Listener& listener);

}  // namespace hccl4py::engine
