#include "diagnostics/journal.h"

#include <sys/mman.h>

#include <algorithm>
#include <deque>
#include <mutex>

#include "support/memory_file.h"
#include "support/protocol.h"

namespace hccl4py::engine {

struct JournalEntry::File {
  File() {
    reserve_pages(descriptor, 0, sizeof(JournalHead));
    head().protocol = kProtocol;
    head().process = process_identity();
  }

  static std::shared_ptr<File> shared() {
    struct Current {
      std::mutex mutex;
      std::weak_ptr<File> file;
    };
    auto& current = per_process<Current>();
    const std::lock_guard lock(current.mutex);
    std::shared_ptr<File> file = current.file.lock();
    if (!file) current.file = file = std::make_shared<File>();
    return file;
  }

  JournalHead& head() const { return *reinterpret_cast<JournalHead*>(mapping.data()); }

  // The slots that were closed last are kept, since the rings refer to them.
  JournalSlot* take_slot() {
    constexpr size_t kKept = 4;
    const std::lock_guard lock(mutex);
    JournalSlot* slot = nullptr;
    if (closed.size() > kKept) {
      slot = closed.front();
      closed.pop_front();
    } else {
      constexpr size_t kMappedSlots = 256;
      const size_t offset = sizeof(JournalHead) + slots * sizeof(JournalSlot);
      reserve_pages(descriptor, offset, sizeof(JournalSlot));
      if (slots % kMappedSlots == 0) {
        // A mapping starts at a page, which may be larger than a slot.
        const size_t lead = offset % page_bytes();
        next = reinterpret_cast<JournalSlot*>(
            mappings
                .emplace_back(descriptor, offset - lead, lead + kMappedSlots * sizeof(JournalSlot),
                              PROT_READ | PROT_WRITE)
                .data() +
            lead);
      }
      slot = next++;
      ++slots;
    }
    *slot = {};
    slot->serial = ++serials;
    return slot;
  }

  const Descriptor descriptor = create_memory_file(kJournalName);
  const Mapping mapping{descriptor, 0, sizeof(JournalHead), PROT_READ | PROT_WRITE};
  std::mutex mutex;               // Guards the rest.
  std::vector<Mapping> mappings;  // Of the slots.
  JournalSlot* next = nullptr;
  size_t slots = 0;
  uint64_t serials = 0;
  std::deque<JournalSlot*> closed;
};

JournalEntry::JournalEntry(const std::string& name, const Digest& identity,
                           const Topology& topology)
    : file_(File::shared()), slot_(file_->take_slot()) {
  auto& rings = file_->head().rings;
  ring_ = &rings[static_cast<size_t>(topology.member(topology.rank()).device) % rings.size()];
  slot_->members = job_rank_set(topology, topology.everyone());
  slot_->elsewhere = slot_->members & ~job_rank_set(topology, topology.ranks_here());
  Activity& activity = slot_->activity;
  activity.who = identify(topology, topology.rank());
  activity.communicator = identity.words[0];
  name.copy(activity.communicator_name.data(), activity.communicator_name.size());
  activity.rank = topology.rank();
  slot_->is_open = 1;
}

JournalEntry::~JournalEntry() {
  slot_->is_open = 0;
  const std::lock_guard lock(file_->mutex);
  file_->closed.push_back(slot_);
}

RankIdentity identify(const Topology& topology, Rank rank) {
  const Member& member = topology.member(rank);
  const bool is_thread = std::ranges::any_of(topology.everyone(), [&](Rank other) {
    return other != rank && topology.member(other).process == member.process;
  });
  return {member.process, member.pid, member.job_rank, is_thread ? 1U : 0U,
          topology.is_local(rank) ? 1U : 0U};
}

RankSet job_rank_set(const Topology& topology, std::span<const Rank> ranks) {
  RankSet set;
  for (const uint32_t job_rank : topology.job_ranks(ranks)) {
    if (job_rank < set.size()) set.set(job_rank);
  }
  return set;
}

}  // namespace hccl4py::engine
