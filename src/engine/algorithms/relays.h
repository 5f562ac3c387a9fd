#pragma once

#include "algorithms/plan.h"

namespace hccl4py::engine {

// Spreading one rank's data to all, through one relay on each other machine.
class Relays {
 public:
  explicit Relays(Plan& plan)
      : plan_(plan), topology_(plan.topology()), here_(topology_.machine_of(topology_.rank())) {
    std::vector<Rank> neighbours(topology_.ranks_here().begin(), topology_.ranks_here().end());
    std::erase(neighbours, topology_.rank());
    neighbours_ = plan.keep(std::move(neighbours));
  }

  std::span<const Rank> first_hop() {
    std::vector<Rank> targets;
    for (size_t machine = 0; machine < topology_.machine_count(); ++machine) {
      if (machine != here_) targets.push_back(topology_.relay_for(topology_.rank(), machine));
    }
    targets.insert(targets.end(), neighbours_.begin(), neighbours_.end());
    return plan_.keep(std::move(targets));
  }

  // Adds the step that gets `source`'s data here, if the data comes in this many hops.
  void receive(size_t hops, Rank source, std::byte* output, size_t bytes) {
    const Rank relay = topology_.relay_for(source, here_);
    if (topology_.is_local(source)) {
      if (hops == 1) plan_.receive_first(source, output, bytes);
    } else if (relay == topology_.rank()) {
      if (hops == 1) plan_.receive(plan_.network_delay(), source, output, bytes, neighbours_);
    } else if (hops == 2) {
      plan_.receive(plan_.network_delay() + 1, relay, output, bytes);
    }
  }

 private:
  Plan& plan_;
  const Topology& topology_;
  size_t here_;
  std::span<const Rank> neighbours_;
};

}  // namespace hccl4py::engine
