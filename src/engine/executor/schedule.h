// Runs the plan of one collective at a time, as a state machine that never blocks.
#pragma once

#include <vector>

#include "algorithms/plan.h"
#include "diagnostics/stall.h"
#include "kernels/kernels.h"
#include "runtime/task.h"

namespace hccl4py::engine {

class Schedule {
 public:
  // A reduction is one of `kernels`.
  Schedule(const Topology& topology, Links& links, Sender& sender,
           const KernelSet& kernels = best_kernels());

  // The call must outlive its run.
  void start(Collective& call);
  Progress advance(size_t& budget_bytes);
  bool is_opening() const { return opened_ < plan_.opening().size(); }
  Rank awaited() const { return awaited_; }
  // Of the step that is being run.
  bool is_on_first_chunk() const {
    return is_opening() ? opened_bytes_ == 0 : round_ == plan_.steps()[step_].lag;
  }
  const Plan& plan() const { return plan_; }
  // Whether a peer is known not to have begun the call.
  using IsLate = std::function<bool(Rank)>;
  // Also compares the calls of the ranks that are not next in line.
  Stall inspect(const IsLate& is_late);

 private:
  struct Chunk {
    size_t offset;
    size_t bytes;
  };

  ReduceKernel reducer_for(const Collective& call) const;
  bool save_input(size_t& budget_bytes);
  bool run_opening(size_t& budget_bytes, Progress& progress);
  void inspect_opening(Stall& stall, const IsLate& is_late);
  bool has_heard_in_opening(Rank peer) const;
  void inspect_rounds(Stall& stall);
  bool run(const Step& step, Chunk chunk);
  const std::byte* output_to_send(const Step& step, const std::byte* output) const;
  bool gather(const Step& step, Chunk chunk);
  void reduce(const Step& step, size_t bytes, std::byte* output, const Reservation& outgoing);
  bool copy_out(std::byte* output, const std::byte* data, size_t bytes, Rank source);
  bool settle();

  const Topology& topology_;
  Links& links_;
  Sender& sender_;
  const Rank self_;
  const KernelSet& kernels_;

  const Collective* call_ = nullptr;
  ReduceKernel reducer_ = nullptr;
  Plan plan_;
  size_t opened_ = 0;  // Steps of the opening that are over, and bytes of the next.
  size_t opened_bytes_ = 0;
  size_t round_ = 0;
  size_t step_ = 0;
  size_t gathered_ = 0;  // Of the current step's sources.
  size_t settled_ = 0;   // Of the plan's peers, once the rounds are over.
  Rank awaited_ = kNoRank;
  std::vector<const std::byte*> inputs_;
  // An input that the output would overwrite is copied first.
  std::unique_ptr<std::byte[]> snapshot_;
  std::span<const std::byte> unsaved_;
};

}  // namespace hccl4py::engine
