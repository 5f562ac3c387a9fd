#include "recovery/survivors.h"

namespace hccl4py::engine {
namespace {

// A machine's views only grow, so the round and the count of exclusions tell them apart.
uint64_t summary_of(const View& view) { return view.round << 32 | view.excluded.count(); }

}  // namespace

Survivors::Survivors(Membership membership, Rank rank, std::shared_ptr<const Segment> segment)
    : membership_(std::move(membership)),
      topology_(membership_.roster, rank),
      segment_(std::move(segment)),
      channel_id_(Digest(membership_.endpoint.job).add("survivors").words[0]) {
  if (!membership_.network) return;
  heard_.resize(topology_.size());
  const std::lock_guard lock(membership_.network->mutex());
  channel_ = &membership_.network->channel(channel_id_);
}

Survivors::~Survivors() {
  if (!channel_) return;
  const std::lock_guard lock(membership_.network->mutex());
  membership_.network->close_channel(channel_id_);
}

void Survivors::enter(uint64_t round) {
  std::atomic<uint64_t>& shared = segment_->header().round;
  for (uint64_t seen = shared.load(); seen < round && !shared.compare_exchange_weak(seen, round);) {
  }
}

void Survivors::exclude(const std::bitset<kMaxRanks>& ranks) {
  for (const Rank rank : topology_.everyone()) {
    if (ranks[rank]) segment_->header().excluded[rank / 64].fetch_or(uint64_t{1} << rank % 64);
  }
}

// Two equal readings of something that only grows are a state that it has really been in.
View Survivors::read() const {
  const SegmentHeader& shared = segment_->header();
  for (View last;;) {
    View view{shared.round.load(), {}};
    for (const Rank rank : topology_.everyone())
      view.excluded[rank] = (shared.excluded[rank / 64].load() >> rank % 64 & 1) != 0;
    if (std::exchange(last, view) == view) return view;
  }
}

View Survivors::exchange() {
  if (!channel_) return read();
  const std::lock_guard lock(membership_.network->mutex());
  membership_.network->progress(64);
  View view = read();
  for (const Rank rank : topology_.others()) {
    const auto remote = channel_->remotes.find(membership_.nodes[rank]);
    if (remote == channel_->remotes.end() || remote->second.note.size() != sizeof(View)) continue;
    View theirs;
    remote->second.note.copy(reinterpret_cast<char*>(&theirs), sizeof theirs);
    // An excluded rank has no say, and a rank that has withdrawn speaks only for itself.
    if (std::exchange(heard_[rank], theirs) == theirs || view.excluded[rank]) continue;
    enter(theirs.round);
    exclude(theirs.excluded[rank] ? std::bitset<kMaxRanks>().set(rank) : theirs.excluded);
    view = read();
  }
  return view;
}

// The excluded are told too, for when they come back.
void Survivors::acknowledge(const View& view) {
  const View before = std::exchange(acknowledged_, view);
  if (before == view) return;
  segment_->record(topology_.local_rank_of(topology_.rank())).view.store(summary_of(view));
  if (!channel_) return;
  const std::lock_guard lock(membership_.network->mutex());
  for (const Rank rank : topology_.others()) {
    if (topology_.is_local(rank) || before.excluded[rank]) continue;
    membership_.network->send_note(channel_id_, membership_.nodes[rank],
                                   {reinterpret_cast<const char*>(&view), sizeof view});
    if (view.excluded[rank]) membership_.network->abandon(membership_.nodes[rank]);
  }
}

void Survivors::withdraw() {
  exclude(std::bitset<kMaxRanks>().set(topology_.rank()));
  acknowledge(read());
}

uint64_t Survivors::round_of(Rank rank) const {
  return topology_.is_local(rank)
             ? segment_->record(topology_.local_rank_of(rank)).view.load() >> 32
             : heard_[rank].round;
}

bool Survivors::has_acknowledged(Rank rank, const View& view) const {
  return topology_.is_local(rank)
             ? segment_->record(topology_.local_rank_of(rank)).view.load() == summary_of(view)
             : heard_[rank] == view;
}

bool Survivors::is_dead(Rank rank) const {
  if (topology_.is_local(rank)) {
    return topology_.member(rank).process != process_identity() &&
           !segment_->is_occupied(topology_.local_rank_of(rank));
  }
  const std::lock_guard lock(membership_.network->mutex());
  return membership_.network->is_lost(membership_.nodes[rank]);
}

bool Survivors::is_cut_off(Rank rank, Duration silence) const {
  if (topology_.is_local(rank)) return false;
  const std::lock_guard lock(membership_.network->mutex());
  return membership_.network->silence_of(membership_.nodes[rank]) >
         std::max<Duration>(silence, 5 * Lifelines::kProbeInterval);
}

bool Survivors::is_quorum(const View& view) const {
  std::vector<bool> machines(topology_.machine_count());
  for (const Rank rank : members_of(view)) machines[topology_.machine_of(rank)] = true;
  std::vector<Rank> outside;
  for (const Rank rank : topology_.everyone()) {
    if (!machines[topology_.machine_of(rank)]) outside.push_back(rank);
  }
  // In a tie, the half with the first machine is the quorum.
  if (2 * outside.size() < topology_.size() + (machines[0] ? 1 : 0)) return true;
  return std::ranges::all_of(outside, [&](Rank rank) {
    if (topology_.is_local(rank)) return false;
    const std::lock_guard lock(membership_.network->mutex());
    return membership_.network->has_ended(membership_.nodes[rank]);
  });
}

std::vector<Rank> Survivors::members_of(const View& view) const {
  std::vector<Rank> members(topology_.everyone().begin(), topology_.everyone().end());
  std::erase_if(members, [&](Rank rank) { return view.excluded[rank]; });
  return members;
}

Membership Survivors::membership_of(const View& view) const {
  const std::vector<Rank> members = members_of(view);
  Digest purpose = Digest().add("shrink").add(view.round);
  for (const Rank rank : members) purpose.add(rank);
  return membership_.subset(members, purpose);
}

}  // namespace hccl4py::engine
