// What the binding knows of the groups that threads have open. The GIL guards it.
#pragma once

#include <memory>
#include <set>
#include <utility>
#include <vector>

namespace hccl4py {

class OpenGroup {
 public:
  // This thread's open group, or null.
  static OpenGroup* current() { return count_ != 0 ? current_ : nullptr; }
  // Whether this thread has an open group. Needs no GIL.
  static bool is_open_here() { return current_ != nullptr; }

  static void enter() {
    if (current_ == nullptr) {
      current_ = new OpenGroup;
      ++count_;
    }
    ++current_->depth_;
  }

  // Returns the group if this was its outermost level. A group that its thread never ends is never
  // freed, since freeing needs the GIL.
  static std::unique_ptr<OpenGroup> leave() {
    if (current_ == nullptr || --current_->depth_ != 0) return nullptr;
    --count_;
    return std::unique_ptr<OpenGroup>(std::exchange(current_, nullptr));
  }

  // A chip keeps only the pointers that a call is given, and follows them when the group ends.
  template <class T>
  T& keep(T value) {
    auto kept = std::make_shared<T>(std::move(value));
    kept_.push_back(kept);
    return *kept;
  }

  // The streams on which the group holds back calls.
  std::set<void*> streams;
  // Where the group's inits are to put their communicators.
  std::vector<void* const*> handles;

 private:
  // The open groups of all threads. While there are none, it saves a thread-local lookup.
  static inline size_t count_ = 0;
  static inline thread_local OpenGroup* current_ = nullptr;

  size_t depth_ = 0;
  std::vector<std::shared_ptr<void>> kept_;
};

}  // namespace hccl4py
