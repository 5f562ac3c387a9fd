#pragma once

#include "support/digest.h"

namespace hccl4py::engine {

// This process's datagram socket, through which any process on the machine can wake its progress
// thread. It is open for as long as a Doorbell exists. A ring carries no information, so a ring
// from any other process is harmless.
class Doorbell {
 public:
  Doorbell();
  Doorbell(const Doorbell&) = delete;
  Doorbell& operator=(const Doorbell&) = delete;
  ~Doorbell();

  int descriptor() const { return descriptor_; }
  void ring(const Digest& process) const;
  void drain() const;

  // False once that process has ended, or has destroyed its last communicator and stream.
  static bool exists(const Digest& process);

 private:
  int descriptor_;
};

}  // namespace hccl4py::engine
