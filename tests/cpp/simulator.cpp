#include "simulator.h"

#include <cstring>
#include <deque>

#include "executor/schedule.h"

namespace hccl4py::engine::simulator {
namespace {

template <class T>
T load(const std::byte* data, size_t index) {
  T value;
  std::memcpy(&value, data + index * sizeof value, sizeof value);
  return value;
}

// A wide word stands for the FP32 running sum of 16-bit floats.
template <class T>
void fold_inputs(const Reduction& job, size_t begin, size_t end) {
  for (size_t i = begin / sizeof(T); i < end / sizeof(T); ++i) {
    T total = 0;
    for (const std::byte* input : std::span(job.inputs, job.input_count))
      total = fold(static_cast<Word>(total), static_cast<Word>(load<T>(input, i)));
    for (std::byte* output : {job.output, job.mirror}) {
      if (output != nullptr) std::memcpy(output + i * sizeof total, &total, sizeof total);
    }
  }
}

void add_inputs(const Reduction& job, size_t begin, size_t end) {
  kScalarKernels.reducer(HCCL_DATA_TYPE_INT16, HCCL_REDUCE_SUM)(job, begin, end);
}

template <class From, class To>
void convert_words(HcclDataType /*type*/, std::byte* to, const std::byte* from, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const auto word = static_cast<To>(load<From>(from, i));
    std::memcpy(to + i * sizeof word, &word, sizeof word);
  }
}

KernelSet folding_kernels(bool checks_data) {
  KernelSet kernels = best_kernels();
  if (!checks_data) {
    kernels.reducer = [](HcclDataType, HcclReduceOp) -> ReduceKernel {
      return [](const Reduction&, size_t, size_t) {};
    };
    return kernels;
  }
  kernels.reducer = [](HcclDataType type, HcclReduceOp /*op*/) -> ReduceKernel {
    if (type == kOrderFree) return add_inputs;
    return type == HCCL_DATA_TYPE_FP32 ? fold_inputs<uint32_t> : fold_inputs<Word>;
  };
  kernels.widen = convert_words<Word, uint32_t>;
  kernels.narrow = convert_words<uint32_t, Word>;
  return kernels;
}

struct Sent {
  Header header;
  size_t bytes;
  std::vector<std::byte> data;  // Empty if the job checks none.
  size_t network_hops;
};

class Job {
 public:
  Job(const Placement& placement, std::span<const Collective> calls, CacheSizes caches,
      bool checks_data, Duration round_trip)
      : checks_data_(checks_data), links_(placement.size() * placement.size()) {
    std::vector<Member> members(placement.size());
    for (size_t rank = 0; rank < placement.size(); ++rank) {
      members[rank].machine = members[rank].kernel = Digest().add(placement[rank]);
      members[rank].caches = caches;
      members[rank].buffer_ceiling_bytes = 200 * kMiB;
      members[rank].round_trip_us = round_trip / 1us;
    }
    size_t most_bytes = kLargestZeroCopyBytes;
    for (const Collective& call : calls)
      most_bytes = std::max({most_bytes, call.send_bytes, call.recv_bytes});
    if (!checks_data) scratch_ = std::make_unique_for_overwrite<std::byte[]>(2 * most_bytes);
    const Roster roster = std::make_shared<const std::vector<Member>>(std::move(members));
    for (Rank rank = 0; rank < placement.size(); ++rank) {
      State& state = ranks_.emplace_back(*this, roster, rank, calls[rank]);
      if (!checks_data) {
        state.call.send = scratch_.get();
        state.call.recv = scratch_.get() + most_bytes;
      }
      state.schedule.start(state.call);
    }
  }

  Outcome run() {
    for (bool has_moved = true; has_moved;) {
      has_moved = false;
      for (State& rank : ranks_) {
        size_t budget_bytes = SIZE_MAX;
        const Progress progress =
            rank.is_done ? Progress::kStalled : rank.schedule.advance(budget_bytes);
        has_moved |= progress != Progress::kStalled;
        rank.is_done |= progress == Progress::kDone;
      }
    }
    Outcome outcome;
    for (const State& rank : ranks_) {
      outcome.deadlocks |= !rank.is_done;
      outcome.network_hops = std::max(outcome.network_hops, rank.network_hops);
      outcome.by_rank.push_back(rank.traffic);
      for (const Rank peer : rank.schedule.plan().peers())
        outcome.by_rank.back().connections += rank.topology.is_local(peer) ? 0 : 1;
    }
    for (const auto& link : links_) {
      if (!outcome.deadlocks && link && !link->outgoing.empty())
        fail(HCCL_E_INTERNAL, "a message is left over");
    }
    return outcome;
  }

 private:
  struct State {
    State(Job& job, const Roster& roster, Rank rank, Collective own)
        : call(std::move(own)),
          topology(roster, rank),
          links(topology.size(), [&job, rank](Rank peer) -> Link& { return job.link(rank, peer); }),
          sender(links, {{job.ring_.get(), topology.ring_bytes(LinkKind::kCollective)},
                         [](std::span<std::byte>) {}}),
          schedule(topology, links, sender, job.kernels_) {}

    Collective call;
    Topology topology;
    Links links;
    Sender sender;
    Schedule schedule;
    bool is_done = false;
    size_t network_hops = 0;
    Traffic traffic;
  };

  class BoundedLink final : public Link {
   public:
    BoundedLink(Job& job, Rank rank, Rank peer)
        : job_(job),
          own_(job.ranks_[rank]),
          peer_(peer),
          is_remote_(!own_.topology.is_local(peer)),
          // The network acknowledges several messages at a time.
          depth_(is_remote_ ? own_.topology.window() - kMessagesPerAck + 1
                            : own_.topology.queue_depth()) {
      copies_at_once_ = is_remote_;
    }

    bool has_room() override { return outgoing.size() < depth_; }
    std::byte* take_buffer(size_t /*bytes*/) override { return nullptr; }
    void send(const Header& header, const Payload& payload) override {
      const size_t crossings = is_remote_ ? 1 : 0;
      ++sent_;
      outgoing.push_back({header,
                          payload.bytes,
                          {payload.data, payload.data + (job_.checks_data_ ? payload.bytes : 0)},
                          own_.network_hops + crossings});
      ++own_.traffic.messages;
      own_.traffic.network_messages += crossings;
      own_.traffic.network_bytes += crossings * payload.bytes;
      job_.ranks_[peer_].traffic.received_bytes += crossings * payload.bytes;
    }
    // The network takes a copy at once.
    uint64_t released() override { return is_remote_ ? sent_ : sent_ - outgoing.size(); }
    bool is_settled() override { return true; }

    const Message* peek() override {
      if (incoming().empty()) return nullptr;
      const Sent& sent = incoming().front();
      message_ = {sent.header, sent.bytes,
                  sent.data.empty() ? job_.ring_.get() + kRingBytes : sent.data.data()};
      return &message_;
    }
    void pop() override {
      if (own_.schedule.is_on_first_chunk())
        own_.network_hops = std::max(own_.network_hops, incoming().front().network_hops);
      incoming().erase(incoming().begin());
    }
    size_t backlog() override { return incoming().size(); }

    std::vector<Sent> outgoing;

   private:
    std::vector<Sent>& incoming() { return job_.link(peer_, own_.topology.rank()).outgoing; }

    Job& job_;
    State& own_;
    Rank peer_;
    bool is_remote_;
    size_t depth_;
    Message message_{};
  };

  BoundedLink& link(Rank rank, Rank peer) {
    std::unique_ptr<BoundedLink>& made = links_[rank * ranks_.size() + peer];
    if (!made) made = std::make_unique<BoundedLink>(*this, rank, peer);
    return *made;
  }

  static constexpr size_t kRingBytes = 8 * kMiB;

  const bool checks_data_;
  const KernelSet kernels_ = folding_kernels(checks_data_);
  // A link copies its payload at once, so all the ranks share the ring. What follows the ring
  // stands for a payload that was not kept.
  std::unique_ptr<std::byte[]> ring_ =
      std::make_unique_for_overwrite<std::byte[]>(kRingBytes + kLargestZeroCopyBytes);
  std::unique_ptr<std::byte[]> scratch_;  // Every rank's input and output, if no data is checked.
  std::vector<std::unique_ptr<BoundedLink>> links_;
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
            bool checks_data, Duration round_trip) {
  return Job(placement, calls, caches, checks_data, round_trip).run();
}

}  // namespace hccl4py::engine::simulator
