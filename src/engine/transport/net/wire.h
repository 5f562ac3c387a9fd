// The seam between the engine and its optional network module. The module needs no symbol of the
// engine, and is always built together with it.
#pragma once

#include <sys/socket.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace hccl4py::engine {

// Reliable messages between numbered nodes. Not thread-safe. Failures are std::runtime_error.
class Wire {
 public:
  // Called from inside send, progress and the destructor.
  class Listener {
   public:
    virtual void on_message(std::span<const std::byte> prefix,
                            std::span<const std::byte> payload) noexcept = 0;
    // The message's memory is free again, whether or not it was delivered.
    virtual void on_sent(void* cookie) noexcept = 0;
    virtual void on_lost(uint32_t node) noexcept = 0;

   protected:
    ~Listener() = default;
  };

  struct Options {
    const char* interface;
    const sockaddr* address;  // One of the interface's.
    size_t largest_message_bytes;
    uint32_t node;
    uint64_t key;  // Only nodes with the same key connect.
  };

  Wire() = default;
  Wire(const Wire&) = delete;
  Wire& operator=(const Wire&) = delete;
  virtual ~Wire() = default;

  virtual std::string address() = 0;
  virtual void learn_addresses(std::vector<std::string> addresses) = 0;
  // Whether either node has begun to connect, which its first message to the other does.
  virtual bool is_in_contact(uint32_t node) const = 0;
  virtual void send(uint32_t node, std::span<const std::byte> prefix,
                    std::span<const std::byte> payload, void* cookie) = 0;
  // Whether anything happened.
  virtual bool progress() = 0;
  // A descriptor that becomes readable when there is progress to make, or -1 if there is some now.
  virtual int arm() = 0;
  // Those on which something has been sent that the other machine has not received, as far as that
  // can be known without its process's help.
  virtual std::vector<int> delivering_sockets() = 0;
  // The sockets of the connections made so far.
  virtual std::vector<int> sockets() = 0;
};

using OpenWire = Wire* (*)(const Wire::Options& options, Wire::Listener& listener);

}  // namespace hccl4py::engine
