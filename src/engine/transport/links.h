#pragma once

#include <functional>
#include <vector>

#include "transport/link.h"

namespace hccl4py::engine {

// The links of one kind, by rank. Each is made when it is first needed: in a large job most never
// are.
class Links {
 public:
  Links(Rank size, std::function<Link&(Rank)> make) : links_(size), make_(std::move(make)) {}

  Link& operator[](Rank peer) {
    if (links_[peer] == nullptr) [[unlikely]]
      links_[peer] = &make_(peer);
    return *links_[peer];
  }

 private:
  std::vector<Link*> links_;
  std::function<Link&(Rank)> make_;
};

}  // namespace hccl4py::engine
