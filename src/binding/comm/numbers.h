// Collectives on Python numbers, which travel exactly or not at all.
#pragma once

#include "comm/methods.h"

namespace hccl4py {

nb::object all_reduce_number(Communicator& self, const Mode& mode, nb::handle x, nb::handle op);
nb::object reduce_number(Communicator& self, const Mode& mode, nb::handle x, nb::handle op,
                         uint32_t root);
nb::object broadcast_number(Communicator& self, const Mode& mode, nb::handle x, uint32_t root);
nb::object all_gather_number(Communicator& self, const Mode& mode, nb::handle x);
nb::object gather_number(Communicator& self, const Mode& mode, nb::handle x, uint32_t root);

}  // namespace hccl4py
