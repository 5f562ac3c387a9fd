#include "executor/transfers.h"

#include <algorithm>
#include <cstring>

#include "algorithms/selection.h"
#include "kernels/kernels.h"

namespace hccl4py::engine {

// Each method takes an item as far as it can go, and says whether the item has finished.
class Transfers::Pass {
 public:
  Pass(Mesh& mesh, TransferOrder& order, size_t& budget_bytes)
      : mesh_(mesh), order_(order), self_(mesh.topology().rank()), budget_bytes_(budget_bytes) {}

  bool has_moved() const { return moved_; }

  bool run(Item& item) {
    if (item.transfer.is_from_any() && !find_source(item.transfer)) return false;
    item.awaited = item.transfer.peer();
    if (item.transfer.peer() == self_) return copy(item);
    return item.transfer.is_send() ? send(item) : receive(item);
  }

 private:
  size_t next_bytes(const Item& item) const {
    const Topology& topology = mesh_.topology();
    return std::min(
        item.transfer.bytes - item.done_bytes,
        selection::transfer_chunk_bytes(topology, item.transfer.peer(), item.transfer.bytes));
  }

  // Running out of budget counts as moving: there is more to do at once.
  bool affords(size_t bytes) {
    moved_ |= bytes > budget_bytes_;
    return bytes <= budget_bytes_;
  }

  void count(Item& item, size_t bytes) {
    item.done_bytes += bytes;
    budget_bytes_ -= bytes;
    moved_ = true;
  }

  bool copy(Item& item) {
    const Transfer& transfer = item.transfer;

    while (item.done_bytes < transfer.bytes) {
      const size_t bytes = next_bytes(item);
      if (!affords(bytes)) return false;
      move_part(transfer.recv, transfer.send, transfer.bytes, item.done_bytes, bytes);
      count(item, bytes);
    }
    return true;
  }

  bool find_source(Transfer& receive) {
    receive.signature.detail = order_.matcher()->claim_any(mesh_, receive.signature.tag);
    if (receive.is_from_any()) return false;
    order_.number(receive);
    if (receive.source != nullptr) *receive.source = receive.peer();
    return true;
  }

  bool is_remote(const Transfer& transfer) const {
    return !mesh_.topology().is_local(transfer.peer());
  }

  bool is_small(const Transfer& transfer) const {
    return selection::is_small_transfer(mesh_.topology(), transfer.bytes);
  }

  bool travels_in_offer(const Transfer& transfer) const {
    return order_.matcher() != nullptr && is_remote(transfer) && is_small(transfer);
  }

  // Where tags select every send waits, since a sender that ran ahead would change which message a
  // receive from any source gets.
  bool need_not_wait(const Transfer& send) const {
    return is_remote(send) && is_small(send) && order_.continues_run(send) &&
           order_.matcher() == nullptr && mesh_.state_of(send.peer()) == PeerState::kPresent;
  }

  // Tells the peer that this side has begun. Between machines, an announcement without a payload
  // ignores the window, because the peer may not read this link until its next transfer.
  bool announce(Item& item) {
    if (item.is_started) return true;
    const Transfer& transfer = item.transfer;
    Link& link = mesh_.link(transfer.peer(), LinkKind::kMatching);
    const bool has_payload = transfer.is_send() && travels_in_offer(transfer);
    if ((has_payload || !is_remote(transfer)) && !link.has_room()) return false;
    item.done_bytes = has_payload ? transfer.bytes : 0;
    link.send(transfer.signature.header(), {Protocol::kInline, transfer.send, item.done_bytes});
    if (!transfer.is_send() && is_remote(transfer) && order_.matcher() != nullptr)
      order_.matcher()->await_offer(transfer);
    item.is_started = moved_ = true;
    return true;
  }

  // Whether the next chunk can be sent before the match, and hold up no other transfer.
  bool may_go_ahead(const Item& item) {
    const Transfer& send = item.transfer;
    if (is_remote(send)) return item.done_bytes < selection::bytes_ahead(mesh_.topology());
    return send.bytes <= kInlineBytes ||
           mesh_.link(send.peer(), LinkKind::kSendData).has_buffer(next_bytes(item));
  }

  // Returns whether the send has been matched, or need not be.
  bool match_in_order(Item& item) {
    const Transfer& transfer = item.transfer;
    while ((!item.is_started || item.done_bytes < transfer.bytes) && may_go_ahead(item) &&
           send_chunk(item))
      item.is_started = true;
    if (!item.is_started && transfer.bytes == 0) return false;  // Even an empty send has one chunk.
    Link& ready = mesh_.link(transfer.peer(), LinkKind::kMatching);
    for (; const Message* const message = ready.peek(); ready.pop()) {
      // Skips the ready messages of earlier sends that ended unmatched; the receiver checks those
      // sends.
      const uint32_t number = Signature::from(message->header).number;
      if (static_cast<int32_t>(number - transfer.signature.number) < 0) continue;
      transfer.check_against(mesh_.topology(), message->header);
      ready.pop();
      return true;
    }
    return need_not_wait(transfer);
  }

  bool match_by_tag(Item& item, TagMatcher& matcher) {
    Transfer& transfer = item.transfer;
    matcher.collect(mesh_, transfer.peer());
    if (!announce(item)) return false;
    if (!item.has_partner) {
      const std::optional<Signature> ready = matcher.take_ready(transfer);
      if (!ready) return false;
      transfer.signature.number = ready->number;
      transfer.check_against(mesh_.topology(), ready->header());
      item.has_partner = true;
    }
    // Even an empty send has one chunk.
    return travels_in_offer(transfer) || send_chunk(item);
  }

  bool send(Item& item) {
    const Transfer& transfer = item.transfer;
    TagMatcher* const matcher = order_.matcher();
    if (!item.is_matched) {
      if (!(matcher != nullptr ? match_by_tag(item, *matcher) : match_in_order(item))) return false;
      item.is_matched = moved_ = true;
    }
    while (item.done_bytes < transfer.bytes) {
      if (!send_chunk(item)) return false;
    }
    const LinkKind kind = travels_in_offer(transfer) ? LinkKind::kMatching : LinkKind::kSendData;
    Link& link = mesh_.link(transfer.peer(), kind);
    return link.is_settled() || (need_not_wait(transfer) && link.is_flushed());
  }

  bool send_chunk(Item& item) {
    const Transfer& transfer = item.transfer;
    const std::byte* const from = transfer.send + item.done_bytes;
    const size_t bytes = next_bytes(item);
    if (!affords(bytes)) return false;
    Sender& sender = mesh_.sender(LinkKind::kSendData);
    const auto outgoing = sender.reserve(mesh_.topology().only(transfer.peer()), from, bytes,
                                         selection::zero_copy(transfer.bytes), item.awaited);
    if (!outgoing) return false;
    sender.fill(*outgoing, from);
    sender.send(transfer.peer(), transfer.signature.header(), *outgoing);
    count(item, bytes);
    return true;
  }

  bool take_offer(Item& item, TagMatcher& matcher) {
    const Transfer& transfer = item.transfer;
    std::optional<TagMatcher::Offer> offer = matcher.take_offer(transfer);
    if (!offer) return false;
    offer->signature.number = transfer.signature.number;
    transfer.check_against(mesh_.topology(), offer->signature.header());
    item.has_partner = moved_ = true;
    if (!travels_in_offer(transfer)) return true;
    if (offer->payload.size() != transfer.bytes) fail_corrupt(transfer.peer());
    if (transfer.bytes != 0) copy_bytes(transfer.recv, offer->payload.data(), transfer.bytes);
    item.done_bytes = transfer.bytes;
    item.is_matched = true;
    return true;
  }

  bool receive(Item& item) {
    const Transfer& transfer = item.transfer;
    TagMatcher* const matcher = order_.matcher();
    if (matcher != nullptr) matcher->collect(mesh_, transfer.peer());
    if (!announce(item)) return false;
    if (matcher != nullptr && is_remote(transfer) && !item.has_partner &&
        !take_offer(item, *matcher))
      return false;
    Link& data = mesh_.link(transfer.peer(), LinkKind::kSendData);
    while (!item.is_matched || item.done_bytes < transfer.bytes) {
      const Message* const message = data.peek();
      if (message == nullptr) return false;
      // A chunk for another receive, which has begun on another stream and will take it.
      if (matcher != nullptr &&
          Signature::from(message->header).number != transfer.signature.number)
        return false;
      transfer.check_against(mesh_.topology(), message->header);
      const size_t bytes = next_bytes(item);
      if (message->bytes != bytes || message->data == nullptr) fail_corrupt(transfer.peer());
      if (!affords(bytes)) return false;
      if (bytes != 0) {
        copy_bytes(transfer.recv + item.done_bytes, message->data, bytes,
                   selection::streams(mesh_.topology(), transfer.bytes, /*reduces=*/false));
      }
      data.pop();
      item.is_matched = true;
      count(item, bytes);
    }
    return mesh_.link(transfer.peer(), LinkKind::kMatching).is_settled();
  }

  Mesh& mesh_;
  TransferOrder& order_;
  Rank self_;
  size_t& budget_bytes_;
  bool moved_ = false;
};

Transfers::Transfers(std::span<const Transfer> transfers) {
  items_.reserve(transfers.size());
  for (const Transfer& transfer : transfers) items_.push_back({transfer});
  // Receives come first, so that peers can start sending as early as possible.
  const auto line = [](const Item& item) {
    return std::pair(item.transfer.is_send(), item.transfer.peer());
  };
  if (items_.size() > 1) std::ranges::stable_sort(items_, {}, line);
  size_t head = 0;
  for (size_t i = 0; i < items_.size(); ++i) {
    if (line(items_[i]) != line(items_[head])) head = i;
    ++items_[head].line_length;
  }
}

void Transfers::number(TransferOrder& order) noexcept {
  for (Item& item : items_) order.number(item.transfer);
}

Progress Transfers::advance(Mesh& mesh, TransferOrder& order, size_t& budget_bytes) {
  Pass pass(mesh, order, budget_bytes);
  bool all_done = true;
  bool any_done = false;
  for (size_t first = 0; first < items_.size(); first += items_[first].line_length) {
    Item& head = items_[first];
    for (; head.line_done < head.line_length; ++head.line_done) {
      Item& item = items_[first + head.line_done];
      if (!order.has_turn(item.transfer) || !pass.run(item)) break;
      order.finish(item.transfer);
      any_done = true;
    }
    all_done &= head.line_done == head.line_length;
  }
  if (all_done) return Progress::kDone;
  return any_done || pass.has_moved() ? Progress::kMoved : Progress::kStalled;
}

size_t Transfers::bytes() const {
  size_t sum = 0;
  for (const Item& item : items_) {
    const Signature& call = item.transfer.signature;  // A twin's transfer has no bytes of its own.
    sum += call.count * element_bytes(static_cast<HcclDataType>(call.type));
  }
  return sum;
}

Stall Transfers::inspect(Mesh& mesh, TransferOrder& order) const {
  Stall stall{first(), kNoRank, {}, {}};
  for (size_t start = 0, next = 0; start < items_.size(); start = next) {
    const Item& head = items_[start];
    next = start + head.line_length;
    if (head.line_done == head.line_length) continue;
    const Item& item = items_[start + head.line_done];
    if (item.transfer.is_from_any()) {
      // One sender is enough, so the receive needs nobody in particular until all have gone.
      const std::span<const Rank> others = mesh.topology().others();
      if (std::ranges::none_of(
              others, [&](Rank peer) { return mesh.state_of(peer) == PeerState::kPresent; }))
        stall.needed.assign(others.begin(), others.end());
    }
    if (!order.has_turn(item.transfer) || item.awaited == kNoRank ||
        item.awaited == mesh.topology().rank())
      continue;
    if (stall.awaited == kNoRank) {
      stall.call = item.transfer.signature;
      stall.awaited = item.awaited;
    }
    if (std::ranges::count(stall.needed, item.awaited) == 0) stall.needed.push_back(item.awaited);
    if (!item.is_matched && std::ranges::count(stall.unheard, item.awaited) == 0)
      stall.unheard.push_back(item.awaited);
  }
  return stall;
}

}  // namespace hccl4py::engine
