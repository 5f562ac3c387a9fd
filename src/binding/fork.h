// A forked child has none of its parent's threads, so it abandons whatever they shared.
#pragma once

#include <pthread.h>

namespace hccl4py {

// How many forks separate this process from the one that imported the module. Written only in a
// child that has one thread.
inline unsigned fork_count = 0;

inline void count_forks() {
  pthread_atfork(nullptr, nullptr, [] { ++fork_count; });
}

// The one T of this process; a child gets a new one. It is never destroyed, since other threads may
// use it during exit. The first call in a process needs the GIL.
template <class T>
T& per_process() {
  static T* instance = nullptr;
  static unsigned made_at = 0;
  if (instance == nullptr || made_at != fork_count) [[unlikely]] {
    instance = new T;
    made_at = fork_count;
  }
  return *instance;
}

}  // namespace hccl4py
