// Matching by tag, in a communicator whose tags select.
//
// Every send tells its receiver that it is *offered*, and every receive tells its sender that it is
// *ready*. A send takes the oldest ready receive that has its tag. A receive from any source looks
// for an offer that no other receive has claimed, and then goes on as a receive from that rank.
//
// An offer from another machine may carry its send's payload, which saves a round trip. So the
// receiver pairs those offers with its receives, in the same order as the sender does.
#pragma once

#include <map>

#include "algorithms/call.h"
#include "transport/mesh.h"

namespace hccl4py::engine {

// The communicator's lock guards it.
class TagMatcher {
 public:
  // Takes in what the peer has said of its sends and receives.
  void collect(Mesh& mesh, Rank peer);

  // The signature of the receive that matches this send, if the peer has begun that receive.
  std::optional<Signature> take_ready(const Transfer& send);

  // For receives from other machines, each of which awaits an offer once it has said that it is
  // ready.
  struct Offer {
    Signature signature;
    std::vector<std::byte> payload;
  };
  void await_offer(const Transfer& receive) {
    awaiting_.emplace(key_of(receive), receive.signature.number);
  }
  std::optional<Offer> take_offer(const Transfer& receive);

  // Reserves the peer's next send with this tag, whether or not the offer has come.
  void claim(Rank peer, uint32_t tag) { add_offers({tag, peer}, -1); }
  // Claims an offer with this tag, and returns its sender; kNoRank if there is no offer.
  Rank claim_any(Mesh& mesh, uint32_t tag);

 private:
  using Key = std::pair<uint32_t, Rank>;  // A tag and a peer.

  static Key key_of(const Transfer& transfer) { return {transfer.signature.tag, transfer.peer()}; }
  void add_offers(Key key, int64_t count);

  // Equal keys are in the order of their arrival.
  std::multimap<Key, Signature> ready_;
  std::multimap<Key, Offer> offers_;
  std::multimap<Key, uint32_t> awaiting_;  // The receives' numbers.
  std::map<Key, int64_t> unclaimed_;       // Offers less claims; never zero.
  Rank next_source_ = 0;                   // The senders take turns, so that none starves.
};

}  // namespace hccl4py::engine
