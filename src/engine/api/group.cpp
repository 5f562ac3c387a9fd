#include "api/group.h"

#include <algorithm>

#include "api/boundary.h"
#include "rehearsal/rules.h"

namespace hccl4py::engine {

thread_local std::unique_ptr<Group> Group::owned_;

Group::~Group() {
  if (rehearsing()) RaceChecker::instance().remove(number());
  if (depth_ != 0 && !(calls_.empty() && inits_.empty()))
    warn("a thread ended inside a group, whose calls never ran; end the group");
}

void Group::start() {
  if (!owned_) owned_ = std::make_unique<Group>();
  open_ = owned_.get();
  ++open_->depth_;
}

void Group::end(const std::function<void()>& watch) {
  if (open_ == nullptr) fail(HCCL_E_NOT_SUPPORT, "this thread has started no group");
  if (--open_->depth_ != 0) return;
  open_ = nullptr;
  std::exchange(owned_, nullptr)->launch(watch);
}

void Group::check_kind(Kind kind) {
  if (rehearsing() && kind_.value_or(kind) != kind) {
    fail(HCCL_E_NOT_SUPPORT,
         "on a chip, a group holds one kind of call: inits and destroys, collectives, or sends and "
         "receives");
  }
  kind_ = kind;
}

void Group::refuse_wait_for(const Stream& stream) const {
  if (std::ranges::any_of(queued_, [&](const Queued& each) { return &*each.stream == &stream; })) {
    fail(HCCL_E_NOT_SUPPORT,
         "this thread's open group holds back calls on the stream, which have not begun; end the "
         "group first, even if a call in it was refused");
  }
}

Group::Queued& Group::note_uses(const Ref<Stream>& stream, std::span<const Use> uses) {
  auto queued = std::ranges::find(queued_, &*stream, [](Queued& each) { return &*each.stream; });
  if (queued == queued_.end()) queued = queued_.insert(queued, {stream});
  if (!uses.empty()) {
    RaceChecker::instance().record(uses, number(), RaceChecker::Holder::kOpenGroup);
  }
  queued->uses.insert(queued->uses.end(), uses.begin(), uses.end());
  return *queued;
}

void Group::add(Operator kind, const Ref<Stream>& stream, TaskGroup::Line line,
                std::unique_ptr<Task> task, std::span<const Use> uses) {
  rehearsal::check_grouped(kind);
  check_kind(is_point_to_point(kind) ? Kind::kTransfers : Kind::kCollectives);
  if (rehearsing() && is_point_to_point(kind) &&
      transfer_streams_.try_emplace(line.first, stream->identity()).first->second !=
          stream->identity()) {
    fail(HCCL_E_NOT_SUPPORT,
         "a chip runs all of a communicator's sends and receives in a group on one stream, "
         "whichever they name; give them the same stream");
  }
  calls_.push_back(task.get());
  note_uses(stream, uses).tasks->add(line, std::move(task));
}

std::optional<Transfer> Group::match(const Transfer& transfer, uint64_t communicator,
                                     const Ref<Stream>& stream, std::span<const Use> uses) {
  check_kind(Kind::kTransfers);
  const auto found = std::ranges::find_if(unmatched_, [&](const Unmatched& each) {
    return each.communicator == communicator && each.stream == stream->identity() &&
           each.transfer.is_send() != transfer.is_send();
  });
  if (found == unmatched_.end()) {
    note_uses(stream, uses);
    unmatched_.push_back({transfer, communicator, stream->identity()});
    return std::nullopt;
  }
  const Transfer counterpart = found->transfer;
  unmatched_.erase(found);
  return counterpart;
}

void Group::add(Init init, HcclComm* result) {
  check_kind(Kind::kCommunicators);
  if (rehearsing() && std::ranges::count(inits_, init.device, &Init::device) != 0) {
    fail(HCCL_E_PARA, "the group has an init on device ", init.device,
         " already, and a chip allows one at a time; use two groups");
  }
  inits_.push_back(std::move(init));
  results_.push_back(result);
}

void Group::note_destroy() {
  check_kind(Kind::kCommunicators);
  if (!calls_.empty())
    fail(HCCL_E_PARA, "the destroy would overtake the calls of its group; end the group first");
}

void Group::note_array(const char* name, const void* address, size_t bytes) {
  const std::string_view original(static_cast<const char*>(address), bytes);
  if (rehearsing() && address != nullptr)
    arrays_.push_back({name, original, std::string(original)});
}

void Group::make_communicators(const std::function<void()>& watch) {
  try {
    const std::vector<Ref<Communicator>> made = create_together(inits_, watch);
    for (size_t i = 0; i < made.size(); ++i) *results_[i] = made[i].handle();
  } catch (const Error& error) {
    // Atlas A2 and A3 return success, and leave the handles as they were.
    if (!rehearsing_atlas()) throw;
    report_to_hccl("an init in HcclGroupEnd");
  }
}

void Group::launch(const std::function<void()>& watch) {
  if (!unmatched_.empty()) {
    fail(HCCL_E_PARA, "the group has a ", name_of(unmatched_.front().transfer.signature.kind),
         " between a rank and itself, and no counterpart on the same stream");
  }
  for (const Array& array : arrays_) {
    if (array.original != array.copy) {
      fail(HCCL_E_PARA, array.name,
           " changed, or was freed, before the group ended. A chip reads it "
           "only then");
    }
  }
  make_communicators(watch);
  // All are queued, or none. A stream may have failed or been destroyed meanwhile.
  for (const Queued& each : queued_) {
    const Ref<Stream> stream = HandleTable<Stream>::instance().at(each.stream.handle());
    throw_if(stream->failures().final_failure(true));
  }
  // The ranks match calls in the order made, whichever streams they are on.
  for (Task* const call : calls_) call->on_queued(0);
  if (rehearsing()) RaceChecker::instance().remove(number());
  for (Queued& each : queued_) each.stream->enqueue(std::move(each.tasks), each.uses);
}

}  // namespace hccl4py::engine
