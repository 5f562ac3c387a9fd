#include "transport/net/service_thread.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <cstdlib>
#include <mutex>

namespace hccl4py::engine {
namespace {

// UCX and OpenSSL free their state at exit, when a communicator may still be open.
struct ExitGate {
  std::mutex mutex;  // Held while any thread serves; guards the flag.
  bool is_closed = false;
};

void close_exit_gate() {
  auto& gate = per_process<ExitGate>();
  const std::lock_guard lock(gate.mutex);
  gate.is_closed = true;
}

}  // namespace

ServiceThread::ServiceThread(std::function<Pause()> serve)
    : wake_ups_(Descriptor::open("make an eventfd",
                                 [] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); })) {
  // Registered after the libraries' own handlers, so it runs before them.
  static const int kRegistered [[maybe_unused]] = std::atexit(close_exit_gate);
  thread_ = start_thread("hccl4py-network", [this, serve = std::move(serve)] { run(serve); });
}

ServiceThread::~ServiceThread() {
  is_stopping_.store(true);
  wake();
  thread_.join();
}

void ServiceThread::wake() const { eventfd_write(wake_ups_.get(), 1); }

void ServiceThread::run(const std::function<Pause()>& serve) const {
  auto& gate = per_process<ExitGate>();
  while (!is_stopping_.load()) {
    std::unique_lock lock(gate.mutex);
    if (gate.is_closed) return;
    const auto [descriptors, longest] = serve();
    lock.unlock();
    std::array<pollfd, 3> watched{
        {{wake_ups_.get(), POLLIN, 0}, {descriptors[0], POLLIN, 0}, {descriptors[1], POLLIN, 0}}};
    poll(watched.data(), watched.size(),
         longest ? static_cast<int>(whole_milliseconds(*longest)) : -1);
    eventfd_t count = 0;
    if (watched[0].revents != 0) eventfd_read(wake_ups_.get(), &count);
  }
}

}  // namespace hccl4py::engine
