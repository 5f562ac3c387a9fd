#include "collectives/schedule.h"

#include <algorithm>
#include <cstring>

#include "float_mode.h"
#include "kernels/running_sum.h"

namespace hccl4py {
namespace {

// Whether the buffers overlap other than by this rank's own block lying in both.
bool overlaps_oddly(const Collective& call, Rank self) {
  const auto send = reinterpret_cast<uintptr_t>(call.send);
  const auto recv = reinterpret_cast<uintptr_t>(call.recv);
  if (send + call.send_bytes <= recv || recv + call.recv_bytes <= send) return false;
  switch (call.kind()) {
    case Operator::kAllReduce:
    case Operator::kReduce:
      return send != recv;
    case Operator::kAllGather:
      return send != recv + call.recv_block(self).offset;
    case Operator::kReduceScatter:
    case Operator::kScatter:
      return recv != send + call.send_block(self).offset;
    default:
      return true;
  }
}

}  // namespace

Schedule::Schedule(Mesh& mesh)
    : mesh_(mesh), self_(mesh.topology().rank()), inputs_(mesh.topology().size()) {}

void Schedule::start(Collective& call) {
  if (overlaps_oddly(call, self_)) [[unlikely]] {
    snapshot_.assign(call.send, call.send + call.send_bytes);
    call.send = snapshot_.data();
  }
  call_ = &call;
  if (reduces(call.kind())) reducer_ = kernels_.reducer(call.type(), call.op());
  plan_.make(call, mesh_.topology());
  round_ = step_ = gathered_ = settled_ = 0;
}

Progress Schedule::advance(size_t& budget_bytes) {
  Progress progress = Progress::kStalled;
  const std::span<const Step> steps = plan_.steps();
  for (; round_ < plan_.rounds(); ++round_, step_ = 0) {
    for (; step_ < steps.size(); ++step_) {
      const Step& step = steps[step_];
      // Before the step's first round this wraps, and so is out of range too.
      const size_t index = round_ - step.lag;
      if (index >= plan_.chunks_in(step.bytes)) continue;
      const size_t offset = index * plan_.chunk_bytes();
      const Chunk chunk{offset, std::min(plan_.chunk_bytes(), step.bytes - offset)};
      if (chunk.bytes > budget_bytes) return Progress::kMoved;
      if (!run(step, chunk)) return progress;
      budget_bytes -= std::min(budget_bytes, chunk.bytes * step.sources.size());
      progress = Progress::kMoved;
    }
  }
  if (!settle()) return progress;
  if (!snapshot_.empty()) [[unlikely]]
    snapshot_ = std::vector<std::byte>();
  return Progress::kDone;
}

// Does all of one chunk, or nothing.
bool Schedule::run(const Step& step, Chunk chunk) {
  for (const Rank target : step.targets) {
    if (!link(target).has_room()) {
      awaited_ = target;
      return false;
    }
  }
  if (!gather(step, chunk)) return false;

  std::byte* const output = step.output == nullptr ? nullptr : step.output + chunk.offset;
  const size_t result_bytes = chunk.bytes * (step.gives_wide ? 2 : 1);
  const std::byte* result = step.reduces ? output : inputs_[0];
  std::array<std::byte, kInlineBytes> small;
  std::byte* staged = nullptr;
  if (step.targets.empty()) {
  } else if (result_bytes <= kInlineBytes) {
    staged = small.data();
  } else if (!can_lend(step, result, result_bytes)) {
    staged = mesh_.outbox(Lane::kCollective).reserve(result_bytes, awaited_);
    if (staged == nullptr) return false;
  }
  gathered_ = 0;

  if (chunk.bytes == 0) {
  } else if (step.reduces) {
    reduce(step, chunk.bytes, output, staged);
  } else if (result == nullptr) {
    link(step.sources[0]).pull(output);
  } else {
    if (staged != nullptr) std::memcpy(staged, result, chunk.bytes);
    if (output != nullptr && step.sources[0] != self_) copy_out(output, result, chunk.bytes);
  }
  // Releasing a loan proves that it was sound, so nothing is passed on before that.
  release_sources(step);
  post(step, staged != nullptr ? staged : result, result_bytes,
       staged != nullptr && staged != small.data());
  // A rank's copy to itself comes after the posts, so that its peers need not wait for it.
  if (!step.reduces && step.sources[0] == self_ && output != nullptr && output != result &&
      chunk.bytes != 0) {
    copy_out(output, result, chunk.bytes);
  }
  return true;
}

bool Schedule::gather(const Step& step, Chunk chunk) {
  for (; gathered_ < step.sources.size(); ++gathered_) {
    const Rank source = step.sources[gathered_];
    if (source == self_) {
      inputs_[gathered_] = step.input + chunk.offset;
      continue;
    }
    const Parcel* const parcel = link(source).peek();
    if (parcel == nullptr) {
      awaited_ = source;
      return false;
    }
    call_->check_against(self_, source, parcel->label);
    const bool needs_address = step.reduces || !step.targets.empty();
    if (parcel->bytes != chunk.bytes * (step.takes_wide && gathered_ == 0 ? 2 : 1) ||
        (parcel->data == nullptr && needs_address)) {
      fail_corrupt(source);
    }
    inputs_[gathered_] = parcel->data;
  }
  return true;
}

bool Schedule::can_lend(const Step& step, const std::byte* data, size_t bytes) {
  return step.lending != Lending::kNever && data != nullptr &&
         std::ranges::all_of(step.targets, [&](Rank target) {
           return link(target).can_lend(data, bytes, step.lending);
         });
}

void Schedule::reduce(const Step& step, size_t bytes, std::byte* output, std::byte* staged) {
  const Reduction job{.inputs = inputs_.data(),
                      .input_count = step.sources.size(),
                      .output = output != nullptr ? output : staged,
                      .mirror = output != nullptr ? staged : nullptr,
                      .streaming = output != nullptr && plan_.is_streaming()};
  const IeeeFloatMode mode;
  if (step.takes_wide || step.gives_wide) [[unlikely]] {
    reduce_running_sum(job, call_->type(), call_->op(), bytes / 2, step.takes_wide,
                       step.gives_wide);
  } else {
    reducer_(job, 0, bytes);
  }
}

void Schedule::copy_out(std::byte* output, const std::byte* data, size_t bytes) const {
  if (plan_.is_streaming()) {
    kernels_.stream_copy(output, data, bytes);
  } else {
    std::memcpy(output, data, bytes);
  }
}

void Schedule::release_sources(const Step& step) {
  for (const Rank source : step.sources) {
    if (source != self_) link(source).pop();
  }
}

void Schedule::post(const Step& step, const std::byte* data, size_t bytes, bool is_staged) {
  for (const Rank target : step.targets) {
    link(target).send(call_->signature_for(target).label(), data, bytes);
    if (is_staged) mesh_.outbox(Lane::kCollective).hold_for(target, link(target));
  }
}

bool Schedule::settle() {
  const std::span<const Rank> others = mesh_.topology().others();
  for (; settled_ < others.size(); ++settled_) {
    if (!link(others[settled_]).is_settled()) {
      awaited_ = others[settled_];
      return false;
    }
  }
  return true;
}

Stall Schedule::inspect() {
  const Topology& topology = mesh_.topology();
  std::vector<size_t> owed(topology.size(), 0);  // Parcels that this call has yet to take.
  std::vector<bool> heard(topology.size(), false);
  for (size_t i = 0; i < plan_.steps().size(); ++i) {
    const Step& step = plan_.steps()[i];
    const size_t chunks = plan_.chunks_in(step.bytes);
    const size_t rounds_run = round_ + (i < step_ ? 1 : 0);
    const size_t done = std::min(chunks, rounds_run - std::min(rounds_run, step.lag));
    for (const Rank source : step.sources) {
      owed[source] += chunks - done;
      if (done != 0) heard[source] = true;
    }
  }
  Stall stall{call_->signature, awaited_, {}, {}};
  for (const Rank peer : topology.everyone()) {
    if (peer == self_) continue;
    const size_t backlog = link(peer).backlog();
    if (owed[peer] != 0 && backlog != 0)
      call_->check_against(self_, peer, link(peer).peek()->label);
    if (owed[peer] > backlog || peer == awaited_) stall.needed.push_back(peer);
    if (!heard[peer] && backlog == 0) stall.unheard.push_back(peer);
  }
  return stall;
}

}  // namespace hccl4py
