// The arrays that a method makes when it is given no `out`. Each is of the input's kind and type.
#pragma once

#include "comm/methods.h"

namespace hccl4py {

// `times / parts` as long as `x` on its first axis; flat if its blocks would cut across rows.
nb::object allocate_like(Communicator& self, const Array& x, size_t times, size_t parts);
// An output for blocks of these counts; flat if a block would cut across x's rows.
nb::object allocate_blocks(Communicator& self, const Array& x, std::span<const uint64_t> counts);

// For all_gather_v among ranks that do not know one another's lengths. The ranks exchange their
// lengths, and `pair` gets an output if it has none. Returns the counts.
nb::list exchange_lengths(Communicator& self, const Mode& mode, Pair& pair);

}  // namespace hccl4py
