// All that differs, for a Communicator, between the host engine and a chip. In rehearsal the engine
// is served as a chip. Everything here needs the GIL.
#pragma once

#include <mutex>

#include "abi/resources.h"

namespace hccl4py {

struct BackendTraits {
  // A communicator's calls run one after another, so they share one lane, and a batch goes whole.
  bool has_one_order;
  size_t streams_per_lane;
  // Operators take host memory, so a call on an ordinary array needs no staging.
  bool reaches_host_memory;
  // The library itself averages, and reduces truth values.
  bool converts_reductions;
  bool moves_float8;
  bool gathers_uneven_in_place;
  bool has_bounded_barrier;
  bool writes_output_off_root;  // In a reduce.
  // An abort can drop one communicator's calls from a stream, and ends their use of memory.
  bool aborts_cleanly;
  bool can_shrink;
};

// Whose stream a call is on.
enum class StreamOwner : uint8_t {
  kQueue,
  kTorch,
  kCaller,  // The caller may destroy the stream once the work is over.
};

class Backend : public BackendTraits {
 public:
  // Comes before each call is queued. It may run Python code.
  virtual void before_call(aclrtContext context, int32_t device) const = 0;
  // Keeps a device's launches in the order of their calls. While a lock is held, no Python code may
  // run, and the launch lets go of the GIL.
  virtual std::unique_lock<std::mutex> lock_launches(int32_t device) const = 0;
  // Host memory from which device memory is filled; null if the host can write device memory.
  virtual PinnedMemory allocate_pinned(size_t bytes) const = 0;

  // Has `callback` called once the event has passed. False if the event must be polled.
  virtual bool notify(aclrtEvent event, void (*callback)()) const = 0;
  // For a call whose event has passed: whether its outcome is known. Throws the stream's failure.
  virtual bool confirm_end(aclrtStream stream, StreamOwner owner) const = 0;
  // The failure of a call that has ended, given its stream's failure and the communicator's first
  // failure. `comm` may be null.
  virtual std::optional<Failure> failure_of_call(HcclComm comm, bool is_stream_shared,
                                                 const std::optional<Failure>& of_stream,
                                                 const std::optional<Failure>& first) const = 0;

 protected:
  constexpr explicit Backend(BackendTraits traits) : BackendTraits(traits) {}
  ~Backend() = default;
};

extern const Backend& host_backend;
extern const Backend& chip_backend;

inline const Backend& backend() { return the_library.is_chip ? chip_backend : host_backend; }

}  // namespace hccl4py
