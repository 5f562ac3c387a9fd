// The calls that a thread makes between HcclGroupStart and HcclGroupEnd.
#pragma once

#include "communicator/creation.h"
#include "runtime/stream.h"
#include "runtime/task_group.h"

namespace hccl4py::engine {

class Group {
 public:
  Group() = default;
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group();

  // This thread's open group, or null.
  static Group* open() { return open_; }
  static void start();
  static void end(const std::function<void()>& watch);

  // Fails if this thread's group holds back calls on `stream`: a wait for the stream would not
  // cover them.
  static void check_holds_nothing_on(const Stream& stream) {
    if (open_ != nullptr) [[unlikely]]
      open_->refuse_wait_for(stream);
  }

  // The caller has checked each call that it adds.
  void add(Operator kind, const Ref<Stream>& stream, TaskGroup::Line line,
           std::unique_ptr<Task> task, std::span<const Use> uses);
  void add(Init init, HcclComm* result);
  // A transfer between a rank and itself. Returns the earliest unmatched transfer in the other
  // direction, or else keeps `transfer` for a later call to take.
  std::optional<Transfer> match(const Transfer& transfer, uint64_t communicator,
                                const Ref<Stream>& stream, std::span<const Use> uses);
  // A destroy waits for nobody, so it is done at once.
  void note_destroy();

  // Atlas A2 and A3 read a call's count arrays only at the end. Rehearsal then checks that the
  // arrays are unchanged.
  void note_array(const char* name, const void* address, size_t bytes);

  // In rehearsal, the race checker files the calls' memory under this number until the calls are
  // queued.
  uint64_t number() const { return reinterpret_cast<uintptr_t>(this); }

 private:
  enum class Kind : uint8_t { kCommunicators, kCollectives, kTransfers };
  struct Queued {
    Ref<Stream> stream;
    std::unique_ptr<TaskGroup> tasks = std::make_unique<TaskGroup>();
    std::vector<Use> uses{};
  };
  struct Unmatched {
    Transfer transfer;
    uint64_t communicator;
    uint64_t stream;
  };
  struct Array {
    std::string name;
    std::string_view original;
    std::string copy;
  };

  void check_kind(Kind kind);
  Queued& note_uses(const Ref<Stream>& stream, std::span<const Use> uses);
  void refuse_wait_for(const Stream& stream) const;
  void make_communicators(const std::function<void()>& watch);
  void launch(const std::function<void()>& watch);

  static inline thread_local constinit Group* open_ = nullptr;
  static thread_local std::unique_ptr<Group> owned_;

  size_t depth_ = 0;
  std::optional<Kind> kind_;
  std::vector<Queued> queued_;
  std::vector<Task*> calls_;  // The tasks of queued_, in the order of the calls.
  std::map<uint64_t, uint64_t> transfer_streams_;  // In rehearsal, by communicator.
  std::vector<Unmatched> unmatched_;
  std::vector<Init> inits_;
  std::vector<HcclComm*> results_;
  std::vector<Array> arrays_;
};

}  // namespace hccl4py::engine
