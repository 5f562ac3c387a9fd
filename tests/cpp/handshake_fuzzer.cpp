// Plays the input to a real host, as a stranger or as an admitted guest, and to a guest's decoder.
// Whatever a stranger says, a real guest must still get in. Whatever a guest says, the host must
// end.
#include <poll.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "rendezvous/client.h"
#include "rendezvous/server.h"
#include "rendezvous/socket.h"

namespace {

using namespace hccl4py::engine;

void decode_as_a_guest(std::string bytes) {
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
    if (name == "hccl4py-meet") return true;
  }
  return false;
}

void play_to_a_host(const std::string& bytes, bool is_admitted) {
  const Invitation invitation{.place = Digest::random(),
                              .token = Digest::random(),
                              .hosting = Invitation::Hosting::kStanding};
  std::vector<Descriptor> listeners;
  listeners.push_back(try_listen(invitation.local()));
  start_host(std::move(listeners), invitation);
  const Descriptor socket = start_connection(invitation.local());
  send_all(socket, (is_admitted ? to_bytes(Hello{kProtocol, invitation.token, 1, 0}) : "") + bytes);
  if (is_admitted) {
    shutdown(socket.get(), SHUT_WR);
    wait_for_the_end(socket);
  } else if (const Patience patience;
             Guest(invitation, 1, 0, patience).gather("share", true).front() != "share") {
    std::abort();
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size == 0) return 0;
  const std::string bytes(reinterpret_cast<const char*>(data + 1), size - 1);
  decode_as_a_guest(bytes);
  play_to_a_host(bytes, data[0] % 2 == 0);
  // The leak check must not run while the host still holds its exception.
  while (has_host_thread()) sched_yield();
  return 0;
}
