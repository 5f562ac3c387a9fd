#include "executor/tag_matcher.h"

namespace hccl4py::engine {

namespace {

// The oldest entry with the key, or the end.
template <class Map>
auto find_oldest(Map& entries, const typename Map::key_type& key) {
  const auto oldest = entries.lower_bound(key);
  return oldest != entries.end() && oldest->first == key ? oldest : entries.end();
}

}  // namespace

void TagMatcher::collect(Mesh& mesh, Rank peer) {
  Link& link = mesh.link(peer, LinkKind::kMatching);
  for (; const Message* const message = link.peek(); link.pop()) {
    const Signature theirs = Signature::from(message->header);
    const Key key{theirs.tag, peer};
    if (theirs.kind == Operator::kSend) {
      add_offers(key, 1);
      if (!mesh.topology().is_local(peer))
        offers_.emplace(key, Offer{theirs, {message->data, message->data + message->bytes}});
    } else {
      ready_.emplace(key, theirs);
    }
  }
}

std::optional<Signature> TagMatcher::take_ready(const Transfer& send) {
  const auto oldest = find_oldest(ready_, key_of(send));
  if (oldest == ready_.end()) return std::nullopt;
  return ready_.extract(oldest).mapped();
}

std::optional<TagMatcher::Offer> TagMatcher::take_offer(const Transfer& receive) {
  const auto offer = find_oldest(offers_, key_of(receive));
  const auto first_in_line = find_oldest(awaiting_, key_of(receive));
  if (offer == offers_.end() || first_in_line->second != receive.signature.number)
    return std::nullopt;
  awaiting_.erase(first_in_line);
  return std::move(offers_.extract(offer).mapped());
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
