// The trace of a real HCCL, which has only what the binding can see: each launch, and each wait for
// a stream or an event. The host engine writes its own trace. Only open_chip_trace needs the GIL.
#pragma once

#include <hccl/hccl_types.h>

#include <type_traits>

#include "data_types.h"

namespace hccl4py {

class TraceFile;

// Null unless a chip is being traced. Written with the GIL held, before there is a communicator.
inline TraceFile* chip_trace = nullptr;

// Raises OPEN_FILE_FAILURE.
void open_chip_trace();

// An operator's first count times the width of its first data type; 0 if it has no scalar count.
template <class... Arguments>
uint64_t bytes_in(Arguments... arguments) {
  uint64_t count = 0;
  uint64_t width = 0;
  [[maybe_unused]] const auto note = [&]<class T>(T argument) {
    if constexpr (std::is_same_v<T, uint64_t>) count = count != 0 ? count : argument;
    if constexpr (std::is_same_v<T, HcclDataType>)
      width = width != 0 ? width : element_bytes(argument);
  };
  (note(arguments), ...);
  return count * width;
}

class TracedLaunch {
 public:
  TracedLaunch(const char* function, HcclComm comm, uint64_t bytes) {
    if (chip_trace != nullptr) [[unlikely]]
      begin(function, comm, bytes);
  }
  TracedLaunch(const TracedLaunch&) = delete;
  TracedLaunch& operator=(const TracedLaunch&) = delete;
  ~TracedLaunch() {
    if (chip_trace != nullptr) [[unlikely]]
      end();
  }

 private:
  static void begin(const char* function, HcclComm comm, uint64_t bytes);
  static void end();
};

// One slice of a wait. Slices that follow one another become one record.
class TracedWait {
 public:
  explicit TracedWait(bool may_block) : is_on_(may_block && chip_trace != nullptr) {
    if (is_on_) [[unlikely]]
      begin();
  }
  TracedWait(const TracedWait&) = delete;
  TracedWait& operator=(const TracedWait&) = delete;
  ~TracedWait() {
    if (is_on_) [[unlikely]]
      end();
  }

 private:
  static void begin();
  static void end();

  bool is_on_;
};

}  // namespace hccl4py
