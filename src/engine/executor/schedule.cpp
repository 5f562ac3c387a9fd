#include "executor/schedule.h"

#include <algorithm>

#include "float_mode.h"
#include "kernels/running_sum.h"

namespace hccl4py::engine {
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
    case Operator::kAllGatherV:
      return send != recv + call.recv_block(self).offset;
    case Operator::kReduceScatter:
    case Operator::kScatter:
      return recv != send + call.send_block(self).offset;
    default:
      return true;
  }
}

}  // namespace

Schedule::Schedule(const Topology& topology, Links& links, Sender& sender, const KernelSet& kernels)
    : topology_(topology),
      links_(links),
      sender_(sender),
      self_(topology.rank()),
      kernels_(kernels),
      plan_(topology),
      inputs_(topology.size()) {}

ReduceKernel Schedule::reducer_for(const Collective& call) const {
  if (call.signature.combine < Combine::kAny) return kernels_.reducer(call.type(), call.op());
  constexpr std::array kBytewise{reduce_any, reduce_all, reduce_and, reduce_or, reduce_xor};
  return kBytewise[static_cast<size_t>(call.signature.combine) -
                   static_cast<size_t>(Combine::kAny)];
}

void Schedule::start(Collective& call) {
  if (call.has_buffers && !call.is_scattered && overlaps_oddly(call, self_)) [[unlikely]] {
    snapshot_ = std::make_unique_for_overwrite<std::byte[]>(call.send_bytes);
    unsaved_ = {call.send, call.send_bytes};
    call.send = snapshot_.get();
  }
  call_ = &call;
  if (plan_.make(call) && reduces(call.kind())) reducer_ = reducer_for(call);
  opened_ = opened_bytes_ = round_ = step_ = gathered_ = settled_ = 0;
}

Progress Schedule::advance(size_t& budget_bytes) {
  if (!unsaved_.empty() && !save_input(budget_bytes)) [[unlikely]]
    return Progress::kMoved;
  Progress progress = Progress::kStalled;
  if (is_opening() && !run_opening(budget_bytes, progress)) return progress;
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
  snapshot_.reset();
  return Progress::kDone;
}

bool Schedule::run_opening(size_t& budget_bytes, Progress& progress) {
  for (; is_opening(); ++opened_, opened_bytes_ = 0) {
    const Step& step = plan_.opening()[opened_];
    if (!step.targets.empty() && step.bytes > kInlineBytes) sender_.rewind();
    do {
      const Chunk chunk{opened_bytes_,
                        std::min(plan_.opening_chunk_bytes(), step.bytes - opened_bytes_)};
      if (chunk.bytes > budget_bytes) progress = Progress::kMoved;
      if (chunk.bytes > budget_bytes || !run(step, chunk)) return false;
      budget_bytes -= chunk.bytes;
      opened_bytes_ += chunk.bytes;
      progress = Progress::kMoved;
    } while (opened_bytes_ < step.bytes);
  }
  // Every rank has begun this call, and so is done with the last call's messages.
  if (!plan_.steps().empty()) sender_.rewind();
  return true;
}

bool Schedule::save_input(size_t& budget_bytes) {
  const size_t bytes = std::min(unsaved_.size(), budget_bytes);
  copy_bytes(snapshot_.get() + call_->send_bytes - unsaved_.size(), unsaved_.data(), bytes);
  unsaved_ = unsaved_.subspan(bytes);
  budget_bytes -= bytes;
  return unsaved_.empty();
}

// Does all of one chunk, or nothing.
bool Schedule::run(const Step& step, Chunk chunk) {
  if (!gather(step, chunk)) return false;
  const std::byte* const input = inputs_[0];
  const bool copies_own = !step.reduces && step.sources[0] == self_;
  std::byte* const output =
      step.output == nullptr || chunk.bytes == 0 ? nullptr : step.output + chunk.offset;
  const std::optional<Reservation> outgoing =
      step.targets.empty()
          ? Reservation{}
          : sender_.reserve(step.targets, copies_own ? input : output_to_send(step, output),
                            chunk.bytes * (step.gives_wide ? 2 : 1), step.zero_copy, awaited_);
  if (!outgoing) return false;
  gathered_ = 0;

  if (step.reduces) {
    if (chunk.bytes != 0) reduce(step, chunk.bytes, output, *outgoing);
  } else {
    sender_.fill(*outgoing, input);
    if (output != nullptr && !copies_own &&
        !copy_out(output, input, chunk.bytes, step.sources[0])) {
      awaited_ = step.sources[0];
      return false;
    }
  }
  // Before the sends: data read from a peer's own buffer is passed on only if the read was whole.
  for (const Rank source : step.sources) {
    if (source != self_) links_[source].pop();
  }
  for (const Rank target : step.targets)
    sender_.send(target, call_->signature_for(target).header(), *outgoing);
  // A rank's copy to itself comes last, so that its peers need not wait for it.
  if (copies_own && output != nullptr && output != input)
    copy_out(output, input, chunk.bytes, self_);
  return true;
}

// A result needs no second copy if the links copy it from the output, while the output is cached.
const std::byte* Schedule::output_to_send(const Step& step, const std::byte* output) const {
  return !plan_.is_streaming() && sender_.copies_at_once(step.targets) ? output : nullptr;
}

bool Schedule::gather(const Step& step, Chunk chunk) {
  for (; gathered_ < step.sources.size(); ++gathered_) {
    const Rank source = step.sources[gathered_];
    if (source == self_) {
      inputs_[gathered_] = step.input + chunk.offset;
      continue;
    }
    const Message* const message = links_[source].peek();
    if (message == nullptr) {
      awaited_ = source;
      return false;
    }
    call_->check_against(topology_, source, message->header);
    const bool needs_address = step.reduces || !step.targets.empty();
    if (message->bytes != chunk.bytes * (step.takes_wide && gathered_ == 0 ? 2 : 1) ||
        (message->data == nullptr && needs_address)) {
      fail_corrupt(source);
    }
    inputs_[gathered_] = message->data;
  }
  for (size_t i = 0; i < step.gathered.size(); ++i) inputs_[i] = step.gathered[i] + chunk.offset;
  return true;
}

void Schedule::reduce(const Step& step, size_t bytes, std::byte* output,
                      const Reservation& outgoing) {
  Reduction job{inputs_.data(), std::max(step.sources.size(), step.gathered.size()), output,
                outgoing.buffer, plan_.is_streaming()};
  if (call_->signature.combine == Combine::kAverage && !step.is_partial)
    job.divisor = topology_.size();
  // Only one of the two destinations can bypass the cache.
  const bool outgoing_bypasses = sender_.bypasses_cache(outgoing);
  if (output == nullptr || (outgoing_bypasses && !job.streaming)) {
    std::swap(job.output, job.mirror);
    job.streaming = outgoing_bypasses;
  }
  const IeeeFloatMode mode;
  if (step.takes_wide || step.gives_wide) [[unlikely]] {
    reduce_running_sum(kernels_, job, call_->type(), call_->op(), bytes / 2, step.takes_wide,
                       step.gives_wide);
  } else {
    reducer_(job, 0, bytes);
  }
}

// False if the message has to be taken again. A step that passes a message on always has its
// address.
bool Schedule::copy_out(std::byte* output, const std::byte* data, size_t bytes, Rank source) {
  if (data == nullptr) return links_[source].peek()->source->read(output);
  copy_bytes(output, data, bytes, plan_.is_streaming());
  return true;
}

bool Schedule::settle() {
  const std::span<const Rank> peers = plan_.peers();
  for (; settled_ < peers.size(); ++settled_) {
    if (!links_[peers[settled_]].is_settled()) {
      awaited_ = peers[settled_];
      return false;
    }
  }
  return true;
}

Stall Schedule::inspect(const IsLate& is_late) {
  Stall stall{call_->signature, awaited_, {}, {}};
  if (is_opening()) {
    inspect_opening(stall, is_late);
  } else {
    inspect_rounds(stall);
  }
  return stall;
}

// The awaited rank may itself be waiting, so the ranks that have not begun are found by their
// status: every rank on this machine, and the neighbours on other machines.
void Schedule::inspect_opening(Stall& stall, const IsLate& is_late) {
  for (const Rank peer : topology_.ranks_here()) {
    if (peer != self_ && is_late(peer)) stall.unheard.push_back(peer);
  }
  for (const Rank peer : topology_.neighbours()) {
    if (const Message* const message = links_[peer].peek()) {
      // Nobody can be a call ahead of an opening, except a leader at the top.
      if (Signature::from(message->header).number == call_->signature.number)
        call_->check_against(topology_, peer, message->header);
    } else if (!topology_.is_local(peer) && !has_heard_in_opening(peer) && is_late(peer)) {
      stall.unheard.push_back(peer);
    }
  }
  std::ranges::sort(stall.unheard);
  stall.needed = stall.unheard;
  if (awaited_ != kNoRank && std::ranges::count(stall.needed, awaited_) == 0)
    stall.needed.push_back(awaited_);
}

bool Schedule::has_heard_in_opening(Rank peer) const {
  return std::ranges::any_of(plan_.opening().first(opened_ + (opened_bytes_ != 0 ? 1 : 0)),
                             [&](const Step& step) { return step.sources[0] == peer; });
}

void Schedule::inspect_rounds(Stall& stall) {
  std::vector<size_t> owed(topology_.size(), 0);  // Messages that this call has yet to take.
  std::vector<bool> heard(topology_.size(), topology_.tree() != nullptr);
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
  for (const Rank peer : plan_.peers()) {
    const size_t backlog = links_[peer].backlog();
    if (const Message* const message = owed[peer] != 0 ? links_[peer].peek() : nullptr)
      call_->check_against(topology_, peer, message->header);
    if (owed[peer] > backlog || peer == awaited_) stall.needed.push_back(peer);
    if (!heard[peer] && backlog == 0) stall.unheard.push_back(peer);
  }
  std::ranges::sort(stall.needed);
  std::ranges::sort(stall.unheard);
}

}  // namespace hccl4py::engine
