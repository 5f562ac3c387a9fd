// One rank's connection to the server of a rendezvous, where ranks find one another.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "rendezvous/endpoint.h"
#include "rendezvous/frames.h"
#include "support/process.h"
#include "support/settings.h"

namespace hccl4py::engine {

// How long an init may go on.
struct InitDeadline {
  Limit limit = connect_limit();
  Instant start = Clock::now();
  // Polled while waiting. It throws to end the init; a TIMEOUT's text names the limit.
  std::function<void()> watch;

  // Throws likewise.
  void check() const;
  void sleep() const;
  void pause() const {
    check();
    sleep();
  }
};

class RendezvousClient {
 public:
  // Returns once the server has admitted this rank.
  RendezvousClient(const Endpoint& endpoint, uint32_t size, uint32_t rank,
                   const InitDeadline& deadline);

  // Gives this rank's share, and returns everyone's.
  std::vector<std::string> gather(const std::string& share, bool is_last = false);

  template <class T>
  std::vector<T> gather_values(const T& value) {
    std::vector<T> values;
    for (const std::string& share : gather(to_bytes(value))) values.push_back(from_bytes<T>(share));
    return values;
  }

  Duration round_trip() const;

  // After the first round of a local rendezvous: the memory file that all its clients have.
  Descriptor take_file() { return std::move(file_); }

  // Throws if the rendezvous has failed meanwhile.
  void check();
  // Ends the rendezvous for everyone.
  void abandon(const Error& error);

 private:
  bool try_connect(const Endpoint& endpoint);
  bool shake_hands(const Endpoint& endpoint);
  std::optional<Frame> unproven_frame(const Endpoint& endpoint);
  void check_deadline(const Endpoint& endpoint) const;
  void offer_to_serve(const Endpoint& endpoint) const;
  void send(const Frame& frame);
  std::optional<Frame> next_frame();
  std::optional<Frame> take_frame();
  [[noreturn]] void give_up(const Error& reason);

  uint32_t size_;
  uint32_t rank_;
  uint32_t member_;  // Its rank in the communicator.
  uint32_t label_;
  const InitDeadline& deadline_;
  Descriptor socket_;
  std::string buffer_;
  Signer outgoing_;
  Signer incoming_;
  std::string absence_;  // Why this rank is not admitted yet; empty if nobody listens.
  Descriptor file_;
};

}  // namespace hccl4py::engine
