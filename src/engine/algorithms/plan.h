// A collective, as one rank sees it, is a list of steps.
//
// A *step* takes data from its sources, reducing if it is told to, and gives the result to its
// targets and its output. It does so a *chunk* at a time, one chunk in each *round*, beginning in
// round `lag`. So steps with successive lags form a pipeline. A link's *delay* is the rounds that a
// chunk may take on the link before anyone waits: one on a machine, and more on a long network
// link.
//
// Every plan keeps three rules, which make it deadlock-free and let plain queues match its
// messages:
//   1. What a step with lag L sends, a step with lag L + the link's delay receives.
//   2. The steps that join two ranks are in the same order at both ends.
//   3. Whatever the call, a rank's first messages go to the same neighbours, so that ranks which
//      disagree find that out. In a small job, round 0 sends something to every peer.
//
// A larger job has a tree, and keeps rule 3 with an *opening*: steps that run whole, one after
// another, before round 0. The opening goes up the tree and down again, and for a small call is the
// whole plan; see algorithms/on_tree.h.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "algorithms/call.h"
#include "transport/sender.h"
#include "transport/topology.h"

namespace hccl4py::engine {

struct Step {
  size_t lag = 0;
  size_t bytes = 0;
  std::span<const Rank> sources{};  // In the order of reduction. This rank stands for `input`.
  const std::byte* input = nullptr;
  std::span<const Rank> targets{};
  std::byte* output = nullptr;
  bool reduces = false;
  bool is_partial = false;  // Other ranks have yet to be added, so an average is not divided here.
  ZeroCopy zero_copy = ZeroCopy::kNever;  // Of `input`, in a step that only copies it.
  // Whether the first source, and the result, are FP32 running sums of 16-bit floats.
  bool takes_wide = false;
  bool gives_wide = false;
  // If not empty, a reduction takes these inputs in place of its sources' data.
  std::span<const std::byte* const> gathered{};
};

class Plan {
 public:
  explicit Plan(const Topology& topology) : topology_(&topology) {}

  // Makes the plan for a call, unless the call repeats the last call. The buffers may overlap only
  // in the standard in-place forms. Returns whether the plan is new.
  bool make(const Collective& call);

  std::span<const Step> steps() const { return steps_; }
  std::span<const Step> opening() const { return opening_; }
  size_t opening_chunk_bytes() const { return topology_->chunk_bytes(1); }
  // Every rank that the plan sends to or receives from.
  std::span<const Rank> peers() const { return peers_; }
  size_t rounds() const { return rounds_; }
  size_t chunk_bytes() const { return chunk_bytes_; }
  size_t chunks_in(size_t bytes) const {
    return bytes <= chunk_bytes_ ? 1 : (bytes - 1) / chunk_bytes_ + 1;
  }
  // The output is too large for the caches, so it is written past them.
  bool is_streaming() const { return streaming_; }

  // For the planners.
  const Topology& topology() const { return *topology_; }
  // A planner calls this before it adds steps. `staged` is the most chunks that any rank stages in
  // a round; a chunk that `widens` doubles on its way.
  void size_chunks(size_t staged, bool widens = false, size_t most_bytes = SIZE_MAX);
  // The same, for blocks that are only copied. Returns whether they go by cross-memory reads, which
  // every rank can tell only if all the blocks have one size.
  bool size_chunks_to_copy(size_t block_bytes, size_t staged);
  // These two are valid after size_chunks. network_delay is the longest delay of any link.
  size_t network_delay() const { return network_delay_; }
  size_t delay_to(Rank peer) const { return topology_->is_local(peer) ? 1 : network_delay_; }
  void add(const Step& step) {
    steps_.push_back(step);
    rounds_ = std::max(rounds_, step.lag + chunks_in(step.bytes));
  }
  void send(size_t lag, std::span<const Rank> targets, const std::byte* input, size_t bytes,
            ZeroCopy zero_copy) {
    add({.lag = lag,
         .bytes = bytes,
         .sources = self(),
         .input = input,
         .targets = targets,
         .zero_copy = zero_copy});
  }
  void receive(size_t lag, Rank source, std::byte* output, size_t bytes,
               std::span<const Rank> targets = {}) {
    add({.lag = lag,
         .bytes = bytes,
         .sources = topology_->only(source),
         .targets = targets,
         .output = output});
  }
  // Receives what `source` has sent in round 0.
  void receive_first(Rank source, std::byte* output, size_t bytes) {
    receive(delay_to(source), source, output, bytes);
  }
  void copy(const std::byte* input, std::byte* output, size_t bytes) {
    if (input != output) add({.bytes = bytes, .sources = self(), .input = input, .output = output});
  }
  void add_to_opening(const Step& step);
  // A planner calls this last. It adds the empty messages that rule 3 still needs in a small job.
  void add_empty_messages();
  // Keeps a list, or scratch memory, for as long as the plan.
  template <class T>
  std::span<T> keep(std::vector<T> items) {
    const auto kept = std::make_shared<std::vector<T>>(std::move(items));
    kept_.push_back(kept);
    return *kept;
  }
  std::span<const Rank> self() const { return topology_->only(topology_->rank()); }

 private:
  // All that a plan with no listed blocks depends on.
  struct Key {
    Header signature{};
    const std::byte* send = nullptr;
    const std::byte* recv = nullptr;
  };

  void make_afresh(const Collective& call);
  std::span<const Rank> find_peers();

  std::optional<Key> key_;
  const Topology* topology_;
  std::vector<Step> steps_;
  std::vector<Step> opening_;
  std::span<const Rank> peers_;
  std::vector<std::shared_ptr<void>> kept_;
  std::vector<uint8_t> contacts_;
  size_t rounds_ = 0;
  size_t network_delay_ = 1;
  size_t chunk_bytes_ = 1;
  bool streaming_ = false;
};

}  // namespace hccl4py::engine
