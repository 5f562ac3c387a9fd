// The order of one communicator's outstanding requests. The GIL guards it.
//
// A *lane* is a queue of requests that run one after another, with a stream of its own. The
// program's collectives share a lane, and the callbacks' collectives another. Each peer has a lane
// for sends and a lane for receives; where tags select, it has that pair for each tag. Between
// lanes, a request waits only for earlier requests that use its memory. A chip has a single lane,
// because HCCL runs a communicator's calls one after another.
#pragma once

#include <deque>
#include <unordered_map>

#include "queue/memory_index.h"

namespace hccl4py {

// The upper 32 bits are the tag, where tags select.
enum class LaneId : uint64_t {
  kCollectives,
  kCallbackCollectives,
  kBatches,  // Batches that go whole on one stream. The engine keeps their items in order.
  kToSelf,
  kFirstTransfer,
};
inline bool is_collective_lane(LaneId id) { return id <= LaneId::kCallbackCollectives; }
inline LaneId lane_for(HcclSendRecvType direction, uint32_t peer, uint32_t tag) {
  const uint64_t pair = peer == HCCL4PY_ANY_SOURCE ? 0 : peer + 1;
  return LaneId{(uint64_t{tag} << 32) + static_cast<uint64_t>(LaneId::kFirstTransfer) + 2 * pair +
                direction};
}
inline bool is_receive_lane(LaneId id) {
  return id >= LaneId::kFirstTransfer &&
         (static_cast<uint64_t>(id) - static_cast<uint64_t>(LaneId::kFirstTransfer)) % 2 ==
             HCCL_RECV;
}

// Which of its communicator's calls a method made.
struct CallId {
  LaneId lane;
  uint64_t number;                // Rises within that lane.
  uint64_t transfer_ordinal = 0;  // Among the transfers that have been given a callback.
};

struct Lane : std::enable_shared_from_this<Lane> {
  explicit Lane(LaneId own) : id(own), stream(create_stream()) {}

  LaneId id;
  OwnedStream stream;
  std::deque<RequestPtr> requests;
  size_t deferred = 0;  // How many of the last requests have yet to be launched.

  uint64_t calls = 0;  // How many collectives have begun in the lane, direct calls included.

  // Where the back end has several streams for a lane, events keep the requests in order.
  std::vector<OwnedStream> more_streams;
  size_t turn = 0;

  // The request that the next launch follows; null if no launched request is outstanding.
  Request* last_launched() const {
    return deferred < requests.size() ? requests[requests.size() - deferred - 1].get() : nullptr;
  }
};

class Ordering {
 public:
  // Makes the lane on first use, in the current context.
  Lane& lane(LaneId id) {
    const auto index = backend().has_one_order ? 0 : static_cast<size_t>(id);
    return index < lanes_.size() && lanes_[index] ? *lanes_[index] : find_or_make_lane(index);
  }

  bool is_idle() const { return busy_.empty(); }
  size_t busy_lanes() const { return busy_.size(); }
  bool has_deferred() const { return deferred_ != 0; }
  uint64_t last_number() const { return last_number_; }

  CallId count_call(LaneId id) {
    ++calls_;
    return {id, is_collective_lane(id) ? ++lane(id).calls : calls_};
  }
  uint64_t calls() const { return calls_; }

  // For a request that is about to be added.
  static void choose_stream(Request& request);
  void find_prerequisites(Request& request) const {
    request.prerequisites = memory_.prerequisites_of(request);
  }
  // An earlier request that must get further before this new one can be launched; null if none.
  RequestPtr what_defers(const Request& request) const;
  void add(const RequestPtr& request);
  void mark_launched(Request& request);
  void remove(const Request& request);

  // A deferred request that can be launched now; null if none.
  RequestPtr next_to_launch() const;
  // The request that must end next for the outstanding `request` to end. It may be `request`
  // itself.
  static RequestPtr obstacle_of(const Request& request);

  // The last request of each lane that has any.
  std::vector<RequestPtr> newest() const;
  std::vector<RequestPtr> all() const;
  // Changes whenever a request numbered up to `horizon` moves data or ends.
  uint64_t progress(uint64_t horizon) const;

  std::vector<OwnedStream> take_streams();

 private:
  Lane& find_or_make_lane(size_t index);

  std::vector<std::shared_ptr<Lane>> lanes_;  // By LaneId.
  std::unordered_map<size_t, std::shared_ptr<Lane>> tagged_lanes_;
  size_t most_tagged_lanes_ = 0;  // At this size, the idle tagged lanes are freed.
  std::vector<Lane*> busy_;       // The lanes with requests.
  MemoryIndex memory_;
  size_t deferred_ = 0;
  uint64_t last_number_ = 0;
  uint64_t calls_ = 0;
};

}  // namespace hccl4py
