// Plays the input to a real server, with or without the token, and to a client's
// decoder. Whatever an unauthenticated connection says, a real client must still get in. Whatever a
// client says, the server must end.
#include <poll.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "rendezvous/client.h"
#include "rendezvous/handshake.h"
#include "rendezvous/server.h"
#include "sockets/socket.h"

namespace {

using namespace hccl4py::engine;

void decode_as_a_client(std::string bytes) {
  try {
    while (const auto frame = Frame::take(bytes, 1 << 20))
      split_shares(frame->body, frame->code % 4);
  } catch (const Error& error) {
    if (error.result() != HCCL_E_INTERNAL) std::abort();
  }
}

void wait_for_the_end(const Descriptor& socket) {
  std::string answer;
  Descriptor file;
  // libFuzzer's own alarm can cut a wait short.
  for (const Instant deadline = Clock::now() + 10s; Clock::now() < deadline;) {
    wait_for(socket, POLLIN, 1s);
    if (!receive_some(socket, answer, SIZE_MAX, &file)) return;
  }
  std::abort();
}

bool has_host_thread() {
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    if (name == "hccl4py-server") return true;
  }
  return false;
}

void play_to_a_host(const std::string& bytes, bool is_admitted) {
  const Endpoint endpoint{.place = Digest::random(),
                          .token = Digest::random(),
                          .serving = Endpoint::Serving::kStanding};
  std::vector<Descriptor> listeners;
  listeners.push_back(try_listen(endpoint.local()));
  start_server(std::move(listeners), endpoint);
  const Descriptor socket = start_connection(endpoint.local());
  send_all(socket,
           (is_admitted ? to_bytes(Hello::make(endpoint, kNoChallenge, 1, 0)) : "") + bytes);
  if (is_admitted) {
    shutdown(socket.get(), SHUT_WR);
    wait_for_the_end(socket);
  } else if (const InitDeadline deadline;
             RendezvousClient(endpoint, 1, 0, deadline).gather("share", true).front() != "share") {
    std::abort();
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size == 0) return 0;
  const std::string bytes(reinterpret_cast<const char*>(data + 1), size - 1);
  decode_as_a_client(bytes);
  play_to_a_host(bytes, data[0] % 2 == 0);
  // The leak check must not run while the host still holds its exception.
  while (has_host_thread()) sched_yield();
  return 0;
}
