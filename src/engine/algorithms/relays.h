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

  // Adds the step that gets `source`'s data here, if it has this lag.
  void receive(size_t lag, Rank source, std::byte* output, size_t bytes) {
    const Rank relay = topology_.relay_for(source, here_);
    if (topology_.is_local(source)) {
      if (lag == 1) plan_.receive(1, source, output, bytes);
    } else if (relay == topology_.rank()) {
      if (lag == 1) plan_.receive(1, source, output, bytes, neighbours_);
    } else if (lag == 2) {
      plan_.receive(2, relay, output, bytes);
    }
  }

 private:
  Plan& plan_;
  const Topology& topology_;
  size_t here_;
  std::span<const Rank> neighbours_;
};

}  // namespace hccl4py::engine
