#include "simulator.h"

#include <cstring>
#include <deque>

#include "algorithms/plan.h"
#include "transport/net/network.h"

namespace hccl4py::engine::simulator {
namespace {

using Data = std::shared_ptr<const std::vector<Word>>;

struct Sent {
  Header header;
  size_t bytes;
  Data data;
  size_t network_hops;
};

// One direction between two ranks, as its sender sees it.
class Queue final : public Link {
 public:
  Queue(size_t depth, bool is_remote) : depth_(depth), is_remote_(is_remote) {}

  bool has_room() override { return messages.size() < depth_; }
  std::byte* take_buffer(size_t /*bytes*/) override { return nullptr; }
  void send(const Header& header, const Payload& payload) override {
    ++sent_;
    messages.push_back({header, payload.bytes, nullptr, 0});
  }
  // The network takes a copy at once.
  uint64_t released() override { return is_remote_ ? sent_ : sent_ - messages.size(); }
  bool is_settled() override { return true; }
  const Message* peek() override { return nullptr; }
  void pop() override { messages.erase(messages.begin()); }
  size_t backlog() override { return messages.size(); }

  std::vector<Sent> messages;

 private:
  size_t depth_;
  bool is_remote_;
};

class Job {
 public:
  Job(const Placement& placement, std::span<const Collective> calls, CacheSizes caches,
      bool moves_data)
      : moves_data_(moves_data), queues_(placement.size() * placement.size()) {
    std::vector<Member> members(placement.size());
    for (size_t rank = 0; rank < placement.size(); ++rank) {
      members[rank].machine = members[rank].kernel = Digest().add(placement[rank]);
      members[rank].caches = caches;
      members[rank].buffer_ceiling_bytes = 200 * kMiB;
    }
    const Roster roster = std::make_shared<const std::vector<Member>>(std::move(members));
    for (Rank rank = 0; rank < placement.size(); ++rank)
      ranks_.emplace_back(*this, roster, rank, calls[rank]);
  }

  Outcome run() {
    for (bool has_moved = true; has_moved;) {
      has_moved = false;
      for (State& rank : ranks_) has_moved |= advance(rank);
    }
    Outcome outcome;
    for (const State& rank : ranks_) {
      outcome.deadlocks |= !rank.is_done;
      outcome.network_hops = std::max(outcome.network_hops, rank.network_hops);
      outcome.by_rank.push_back(rank.traffic);
      for (const Rank peer : rank.plan.peers())
        outcome.by_rank.back().connections += rank.topology.is_local(peer) ? 0 : 1;
    }
    for (const auto& queue : queues_) {
      if (!outcome.deadlocks && queue && !queue->messages.empty())
        fail(HCCL_E_INTERNAL, "a message is left over");
    }
    return outcome;
  }

 private:
  struct State {
    State(Job& job, const Roster& roster, Rank rank, const Collective& own)
        : call(own),
          topology(roster, rank),
          plan(topology),
          links(topology.size(),
                [&job, rank](Rank peer) -> Link& { return job.queue(rank, peer); }),
          sender(links, {{job.ring_.get(), topology.ring_bytes(LinkKind::kCollective)},
                         [](std::span<std::byte>) {}}) {
      plan.make(call);
    }

    const Collective& call;
    Topology topology;
    Plan plan;
    Links links;
    Sender sender;
    size_t opened = 0;
    size_t opened_bytes = 0;
    size_t round = 0;
    size_t step = 0;
    size_t gathered = 0;
    bool is_done = false;
    size_t network_hops = 0;
    Traffic traffic;
  };

  Queue& queue(Rank from, Rank to) {
    std::unique_ptr<Queue>& made = queues_[from * ranks_.size() + to];
    if (made) return *made;
    // The network acknowledges half a window at a time.
    const Topology& topology = ranks_[from].topology;
    const bool is_remote = !topology.is_local(to);
    return *(made = std::make_unique<Queue>(is_remote ? kWindow / 2 + 1 : topology.queue_depth(),
                                            is_remote));
  }

  bool advance(State& rank) {
    const Plan& plan = rank.plan;
    bool has_moved = false;
    for (; rank.opened < plan.opening().size(); ++rank.opened, rank.opened_bytes = 0) {
      const Step& step = plan.opening()[rank.opened];
      do {
        const size_t bytes = std::min(plan.opening_chunk_bytes(), step.bytes - rank.opened_bytes);
        if (!take(rank, step, {rank.opened_bytes, bytes})) return has_moved;
        rank.opened_bytes += bytes;
        has_moved = true;
      } while (rank.opened_bytes < step.bytes);
    }
    for (; rank.round < plan.rounds(); ++rank.round, rank.step = 0) {
      for (; rank.step < plan.steps().size(); ++rank.step) {
        const Step& step = plan.steps()[rank.step];
        if (rank.round < step.lag || rank.round - step.lag >= plan.chunks_in(step.bytes)) continue;
        const size_t offset = (rank.round - step.lag) * plan.chunk_bytes();
        if (!take(rank, step, {offset, std::min(plan.chunk_bytes(), step.bytes - offset)}))
          return has_moved;
        has_moved = true;
      }
    }
    rank.is_done = true;
    return has_moved;
  }

  // All of one chunk, or nothing.
  bool take(State& rank, const Step& step, Block chunk) {
    const Rank self = rank.topology.rank();
    for (; rank.gathered < step.sources.size(); ++rank.gathered) {
      const Rank source = step.sources[rank.gathered];
      if (source == self) continue;
      if (queue(source, self).messages.empty()) return false;
      const Sent& message = queue(source, self).messages.front();
      rank.call.check_against(rank.topology, source, message.header);
      if (message.bytes != chunk.bytes * (step.takes_wide && rank.gathered == 0 ? 2 : 1))
        fail_corrupt(source);
    }
    Rank awaited = kNoRank;
    const std::optional<Reservation> outgoing =
        step.targets.empty()
            ? Reservation{}
            : rank.sender.reserve(step.targets, nullptr, chunk.bytes * (step.gives_wide ? 2 : 1),
                                  ZeroCopy::kNever, awaited);
    if (!outgoing) return false;
    rank.gathered = 0;

    const Data result = moves_data_ && chunk.bytes != 0 ? compute(self, step, chunk) : nullptr;
    if (result && step.output != nullptr)
      std::memcpy(step.output + chunk.offset, result->data(), chunk.bytes);
    for (const Rank source : step.sources) {
      if (source == self) continue;
      if (chunk.offset == 0)
        rank.network_hops =
            std::max(rank.network_hops, queue(source, self).messages.front().network_hops);
      queue(source, self).pop();
    }
    for (const Rank target : step.targets) {
      const size_t crossings = rank.topology.is_local(target) ? 0 : 1;
      rank.sender.send(target, rank.call.signature_for(target).header(), *outgoing);
      queue(self, target).messages.back().data = result;
      queue(self, target).messages.back().network_hops = rank.network_hops + crossings;
      ++rank.traffic.messages;
      rank.traffic.network_messages += crossings;
      rank.traffic.network_bytes += crossings * outgoing->payload.bytes;
    }
    return true;
  }

  Data compute(Rank self, const Step& step, Block chunk) {
    std::vector<const void*> inputs;
    for (const std::byte* const input : step.gathered) inputs.push_back(input + chunk.offset);
    for (const Rank source : step.gathered.empty() ? step.sources : std::span<const Rank>()) {
      inputs.push_back(source == self ? static_cast<const void*>(step.input + chunk.offset)
                                      : queue(source, self).messages.front().data->data());
    }
    if (inputs.size() != 1 && !step.reduces) fail(HCCL_E_INTERNAL, "a copy has several sources");
    std::vector<Word> result(chunk.bytes / sizeof(Word), 0);
    for (const void* const input : inputs) {
      for (size_t i = 0; i < result.size(); ++i)
        result[i] = fold(result[i], static_cast<const Word*>(input)[i]);
    }
    return std::make_shared<const std::vector<Word>>(std::move(result));
  }

  bool moves_data_;
  // Only its addresses are used, so all the ranks share it.
  std::unique_ptr<std::byte[]> ring_ = std::make_unique_for_overwrite<std::byte[]>(8 * kMiB);
  std::vector<std::unique_ptr<Queue>> queues_;
  std::deque<State> ranks_;
};

}  // namespace

size_t Outcome::most(size_t Traffic::* field) const {
  return std::ranges::max(by_rank, {}, field).*field;
}

size_t Outcome::total(size_t Traffic::* field) const {
  size_t sum = 0;
  for (const Traffic& traffic : by_rank) sum += traffic.*field;
  return sum;
}

Outcome run(const Placement& placement, std::span<const Collective> calls, CacheSizes caches,
            bool moves_data) {
  return Job(placement, calls, caches, moves_data).run();
}

}  // namespace hccl4py::engine::simulator
