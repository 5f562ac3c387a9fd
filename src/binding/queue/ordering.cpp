#include "queue/ordering.h"

#include <algorithm>

#include "abi/group.h"

namespace hccl4py {
namespace {

RequestPtr unmet_prerequisite(const Request& request) {
  for (const auto& [earlier, must_finish] : request.prerequisites) {
    if (earlier->is_outstanding() && (must_finish || !earlier->event)) return earlier;
  }
  return nullptr;
}

}  // namespace

Lane& Ordering::find_or_make_lane(size_t index) {
  if (index <= UINT32_MAX) {
    if (index >= lanes_.size()) lanes_.resize(index + 1);
    return *(lanes_[index] = std::make_shared<Lane>(LaneId{index}));
  }
  if (const auto found = tagged_lanes_.find(index); found != tagged_lanes_.end())
    return *found->second;
  // A program may use a new tag for every message. A lane that no request refers to is idle.
  if (tagged_lanes_.size() >= most_tagged_lanes_) {
    constexpr size_t kSpareLanes = 32;
    std::erase_if(tagged_lanes_, [](const auto& each) { return each.second.use_count() == 1; });
    most_tagged_lanes_ = 2 * tagged_lanes_.size() + kSpareLanes;
  }
  return *tagged_lanes_.emplace(index, std::make_shared<Lane>(LaneId{index})).first->second;
}

void Ordering::choose_stream(Request& request) {
  Lane& lane = *request.lane;
  if (lane.requests.empty()) lane.turn = 0;
  const size_t streams = backend().streams_per_lane;
  const size_t index = lane.turn % streams;
  if (index > lane.more_streams.size()) lane.more_streams.push_back(create_stream());
  request.stream = (index == 0 ? lane.stream : lane.more_streams[index - 1]).get();
  // The stream's last user is the request `streams` places back, or an earlier request.
  if (streams > 1 && lane.requests.size() >= streams)
    request.prerequisites.push_back({lane.requests[lane.requests.size() - streams], true});
}

RequestPtr Ordering::what_defers(const Request& request) const {
  if (deferred_ != 0) {
    // The engine matches transfers in the order of their launches, and a batch may have any peer.
    for (const Lane* lane : busy_) {
      if (lane->deferred != 0 &&
          (lane == request.lane.get() || request.lane->id == LaneId::kBatches))
        return lane->requests.back();
    }
  }
  return unmet_prerequisite(request);
}

void Ordering::add(const RequestPtr& request) {
  request->number = ++last_number_;
  Lane& lane = *request->lane;
  if (lane.requests.empty()) busy_.push_back(&lane);
  lane.requests.push_back(request);
  if (request->stream_owner == StreamOwner::kQueue) ++lane.turn;
  memory_.add(*request);
  if (request->state != Request::State::kDeferred) return;
  ++lane.deferred;
  ++deferred_;
}

void Ordering::mark_launched(Request& request) {
  request.state = Request::State::kLaunched;
  --request.lane->deferred;
  --deferred_;
}

void Ordering::remove(const Request& request) {
  Lane& lane = *request.lane;
  memory_.remove(request);
  // The request is first in its lane, unless an abort has left an earlier request to the thread
  // that is working on it.
  const auto place = std::ranges::find(lane.requests, &request, &RequestPtr::get);
  if (static_cast<size_t>(lane.requests.end() - place) <= lane.deferred) {
    --lane.deferred;
    --deferred_;
  }
  lane.requests.erase(place);
  if (lane.requests.empty()) std::erase(busy_, &lane);
}

RequestPtr Ordering::next_to_launch() const {
  if (OpenGroup::current() != nullptr) return nullptr;  // The launch would join the group.
  for (const Lane* lane : busy_) {
    if (lane->deferred == 0) continue;
    const RequestPtr& next = lane->requests[lane->requests.size() - lane->deferred];
    if (next->state == Request::State::kDeferred && !unmet_prerequisite(*next)) return next;
  }
  return nullptr;
}

// Each step leads to an older request at the head of another lane, so there are few steps.
RequestPtr Ordering::obstacle_of(const Request& request) {
  for (const Lane* lane = request.lane.get();;) {
    const RequestPtr& head = lane->requests.front();
    std::vector<Prerequisite>& prerequisites = head->prerequisites;
    while (!prerequisites.empty() && !prerequisites.back().request->is_outstanding())
      prerequisites.pop_back();
    if (prerequisites.empty()) return head;
    lane = prerequisites.back().request->lane.get();
  }
}

std::vector<RequestPtr> Ordering::newest() const {
  std::vector<RequestPtr> found;
  found.reserve(busy_.size());
  for (const Lane* lane : busy_) found.push_back(lane->requests.back());
  return found;
}

std::vector<RequestPtr> Ordering::all() const {
  std::vector<RequestPtr> found;
  for (const Lane* lane : busy_)
    found.insert(found.end(), lane->requests.begin(), lane->requests.end());
  return found;
}

uint64_t Ordering::progress(uint64_t horizon) const {
  uint64_t sum = 0;
  for (const Lane* lane : busy_) {
    const Request& head = *lane->requests.front();
    if (head.number > horizon) continue;
    uint64_t moves = 0;  // A chip does not say.
    if (head.event && the_library.Hccl4pyStreamGetMoves(head.stream, &moves) != ACL_SUCCESS)
      recent_explanation();
    constexpr uint64_t kOddMixer = 0x9E3779B97F4A7C15;
    sum += head.number * kOddMixer + moves;
  }
  return sum;
}

std::vector<OwnedStream> Ordering::take_streams() {
  std::vector<OwnedStream> streams;
  const auto take = [&](const std::shared_ptr<Lane>& lane) {
    if (!lane || !lane->stream) return;
    streams.push_back(std::move(lane->stream));
    for (OwnedStream& stream : std::exchange(lane->more_streams, {}))
      streams.push_back(std::move(stream));
  };
  std::ranges::for_each(lanes_, take);
  for (const auto& [id, lane] : tagged_lanes_) take(lane);
  return streams;
}

}  // namespace hccl4py
