#include "executor/tag_matcher.h"

namespace hccl4py::engine {

void TagMatcher::collect(Mesh& mesh, Rank peer) {
  Link& link = mesh.link(peer, LinkKind::kMatching);
  while (const Message* const message = link.peek()) {
    const Signature theirs = Signature::from(message->header);
    if (theirs.kind == Operator::kSend) {
      add_offers({theirs.tag, peer}, 1);
    } else {
      ready_.emplace(Key{theirs.tag, peer}, theirs);
    }
    link.pop();
  }
}

std::optional<Signature> TagMatcher::take_ready(const Transfer& send) {
  const Key key{send.signature.tag, send.peer()};
  const auto oldest = ready_.lower_bound(key);
  if (oldest == ready_.end() || oldest->first != key) return std::nullopt;
  return ready_.extract(oldest).mapped();
}

Rank TagMatcher::claim_any(Mesh& mesh, uint32_t tag) {
  for (const Rank peer : mesh.topology().others()) collect(mesh, peer);
  for (const Rank first : {next_source_, Rank{0}}) {
    for (auto each = unclaimed_.lower_bound({tag, first});
         each != unclaimed_.end() && each->first.first == tag; ++each) {
      if (each->second < 0) continue;
      const Rank source = each->first.second;
      claim(source, tag);
      next_source_ = source + 1;
      return source;
    }
  }
  return kNoRank;
}

void TagMatcher::add_offers(Key key, int64_t count) {
  const auto entry = unclaimed_.try_emplace(key).first;
  entry->second += count;
  if (entry->second == 0) unclaimed_.erase(entry);
}

}  // namespace hccl4py::engine
