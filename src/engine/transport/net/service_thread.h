// A thread that calls one function, and sleeps between the calls as that function says.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <optional>
#include <thread>

#include "support/clock.h"
#include "support/process.h"

namespace hccl4py::engine {

class ServiceThread {
 public:
  // The sleep ends when a descriptor is readable. A negative descriptor is ignored.
  struct Pause {
    std::array<int, 2> descriptors;
    std::optional<Duration> longest;
  };

  // `serve` must not throw. It is no longer called once the process has begun to exit.
  explicit ServiceThread(std::function<Pause()> serve);
  ServiceThread(const ServiceThread&) = delete;
  ServiceThread& operator=(const ServiceThread&) = delete;
  ~ServiceThread();

  void wake() const;

 private:
  void run(const std::function<Pause()>& serve) const;

  Descriptor wake_ups_;                   // An eventfd.
  std::atomic<bool> is_stopping_{false};  // Written by the destructor; sequentially consistent.
  std::thread thread_;
};

}  // namespace hccl4py::engine
