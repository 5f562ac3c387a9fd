// What `hccl4py status` shows.
#pragma once

#include <string>

namespace hccl4py::engine {

// A JSON array, with an object for each of this user's ranks on this machine. It watches them for a
// moment, to see how much of their time goes on calls.
std::string survey_ranks();

}  // namespace hccl4py::engine
