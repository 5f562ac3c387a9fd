#pragma once

#include "api/boundary.h"
#include "communicator/communicator.h"

namespace hccl4py::engine {

inline Ref<Communicator> communicator_at(HcclComm comm) {
  return HandleTable<Communicator>::instance().at(required(comm, "hccl_comm"));
}

}  // namespace hccl4py::engine
