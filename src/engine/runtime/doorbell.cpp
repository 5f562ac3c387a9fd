#include "runtime/doorbell.h"

#include <mutex>

#include "support/error.h"
#include "support/process.h"
#include "support/socket_address.h"

namespace hccl4py::engine {
namespace {

struct SharedSocket {
  std::mutex mutex;
  Descriptor socket;
  size_t users = 0;
};

Descriptor open_socket() {
  return Descriptor::open("open a socket", [] {
    return socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  });
}

}  // namespace

Doorbell::Doorbell() {
  auto& shared = per_process<SharedSocket>();
  const std::lock_guard lock(shared.mutex);
  if (shared.users == 0) {
    Descriptor opened = open_socket();
    const SocketAddress address = local_address("bell", process_identity());
    // A child that was forked an instant ago may still hold the previous socket.
    for (int tries = 0; bind(opened.get(), address.get(), address.length) != 0; ++tries) {
      if (errno != EADDRINUSE || tries == 1000) fail_system(errno, "bind a socket");
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    shared.socket = std::move(opened);
  }
  ++shared.users;
  descriptor_ = shared.socket.get();
}

Doorbell::~Doorbell() {
  auto& shared = per_process<SharedSocket>();
  const std::lock_guard lock(shared.mutex);
  if (--shared.users == 0) shared.socket = {};
}

// A failure means that the process has unread rings already, or has no doorbell.
void Doorbell::ring(const Digest& process) const {
  const SocketAddress address = local_address("bell", process);
  sendto(descriptor_, "", 1, MSG_NOSIGNAL, address.get(), address.length);
}

bool Doorbell::exists(const Digest& process) {
  const SocketAddress address = local_address("bell", process);
  return connect(open_socket().get(), address.get(), address.length) == 0;
}

void Doorbell::drain() const {
  char ring = 0;
  for (int i = 0; i < 1024 && recv(descriptor_, &ring, 1, 0) >= 0; ++i) {
  }
}

}  // namespace hccl4py::engine
