// The base of Python's Communicator: its life from init to close. Its calls go through its queue.
// The GIL guards it.
#pragma once

#include "queue/request_queue.h"

namespace hccl4py {

class Communicator : public CommState {
 public:
  // From a root info or, if `table` is not None, from the rank table at that path.
  Communicator(uint32_t members, nb::handle root_info, nb::handle table, uint32_t own_rank,
               int32_t own_device, const InitOptions& options, nb::handle config);
  // On an HcclComm that has been made already.
  Communicator(nb::handle given, Timeout limit, bool owns);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  // Fails this communicator, and returns the handle of a new communicator of the remaining ranks.
  nb::object shrink();
  // As in Hccl4pyCommSplit. `exchange` returns None where an Hccl4pyExchange returns false.
  nb::object split(const std::vector<uint32_t>& ranks, nb::handle config, nb::handle exchange);
  // Throws if the twins do not meet. `root_info` or `table` is None.
  void start_monitor(nb::handle root_info, nb::handle table, double seconds);
  void close();
  void abort();

  uint32_t local_rank = 0;
  RequestQueue queue{*this};

 private:
  void enter_device();
  void read_membership();
};

}  // namespace hccl4py
