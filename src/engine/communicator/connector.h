// Connects a sub-communicator on a thread of its own, since neither making a sub-communicator nor
// queuing a call may wait for a peer. The thread starts at once: two members can then talk though a
// third makes no call.
#pragma once

#include <memory>
#include <mutex>
#include <thread>

#include "rendezvous/connect.h"
#include "support/settings.h"

namespace hccl4py::engine {

class Connector {
 public:
  Connector(const Membership& membership, Rank rank, const Member& self);
  Connector(const Connector&) = delete;
  Connector& operator=(const Connector&) = delete;
  ~Connector();

  // Null until the ranks have met. The first call starts the clock for `limit`.
  std::unique_ptr<Mesh> take(const Limit& limit);
  // The connector still meets the other ranks, but only to leave, announcing the failure if there
  // is one.
  void give_up(const std::optional<Error>& announcement);
  bool is_over();

 private:
  void check_deadline();
  void leave_if_given_up();

  std::mutex mutex_;  // Guards all but the thread.
  std::optional<InitDeadline> deadline_;
  bool is_given_up_ = false;
  bool is_cancelled_ = false;
  bool is_over_ = false;
  std::optional<Error> announcement_;
  std::unique_ptr<Mesh> mesh_;
  std::optional<Error> failure_;
  std::thread thread_;
};

// Keeps the connectors of sub-communicators that were destroyed early, so that a late peer learns
// that this rank has left. A communicator and its sub-communicators share one such list.
class AbandonedConnectors {
 public:
  void keep(std::unique_ptr<Connector> connector);

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<Connector>> connectors_;
};

}  // namespace hccl4py::engine
