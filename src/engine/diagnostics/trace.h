// The engine's calls in the process's trace file.
#pragma once

#include <memory>

#include "algorithms/call.h"
#include "trace_file.h"
#include "transport/topology.h"

namespace hccl4py::engine {

// Opens the process's file if tracing is on; else null. Fails with OPEN_FILE_FAILURE.
TraceFile* process_trace();

// What a communicator's calls are recorded with. It has no file if tracing is off.
struct TraceContext {
  TraceContext(const std::string& name, const Digest& identity, const Topology& topology);

  TraceFile* file = process_trace();
  uint32_t communicator = 0;
};

// One call, from when it begins. It counts as failed unless it is ended.
class TracedCall {
 public:
  TracedCall(const TraceContext& context, const Topology& topology, const Signature& call,
             uint64_t bytes);
  TracedCall(const TracedCall&) = delete;
  TracedCall& operator=(const TracedCall&) = delete;
  ~TracedCall();

  // A pass that got nowhere was time spent waiting, as is the time between passes.
  void begin_pass() { pass_began_ns_ = file_.now_ns(); }
  void end_pass(bool has_moved, bool is_done);
  void note_awaited(uint32_t job_rank);

 private:
  TraceFile& file_;
  TraceRecord record_;
  uint64_t place_;
  uint64_t pass_began_ns_ = 0;
};

}  // namespace hccl4py::engine
