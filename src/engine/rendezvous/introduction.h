// An *introduction* is the rendezvous by which a launched job's ranks get their first root info, on
// either back end. Rank 0 serves it, at a place that all the ranks can work out.
#pragma once

#include <hccl4py/host.h>

#include <string>

namespace hccl4py::engine {

// As Hccl4pyIntroduce.
std::string introduce(const Hccl4pyIntroduction& given);

}  // namespace hccl4py::engine
