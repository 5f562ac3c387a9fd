#include "diagnostics/trace.h"

#include "support/process.h"

namespace hccl4py::engine {

TraceFile* process_trace() {
  struct Opened {
    std::mutex mutex;
    std::optional<TraceFile> file;
  };
  const std::string_view directory = TraceFile::directory();
  if (directory.empty()) return nullptr;
  auto& opened = per_process<Opened>();
  const std::lock_guard lock(opened.mutex);
  try {
    return opened.file ? &*opened.file : &opened.file.emplace(directory);
  } catch (const std::system_error& error) {
    fail(HCCL_E_OPEN_FILE_FAILURE, "cannot write a trace in ", in_quotes(directory),
         " (HCCL4PY_TRACE): ", error.code().message());
  }
}

TraceContext::TraceContext(const std::string& name, const Digest& identity,
                           const Topology& topology) {
  if (file != nullptr) {
    communicator =
        file->intern_communicator(name, identity.hex(), topology.job_ranks(topology.everyone()));
  }
}

TracedCall::TracedCall(const TraceContext& context, const Topology& topology, const Signature& call,
                       uint64_t bytes)
    : file_(*context.file),
      record_{
          .begin_ns = file_.now_ns(),
          .bytes = bytes,
          .communicator = context.communicator,
          .call = file_.intern(call.origin != 0 ? call.name() + " in a callback" : call.name()),
          .number = call.number,
          .rank = topology.job_rank(topology.rank()),
          .peer = is_point_to_point(call.kind) && !call.is_from_any()
                      ? topology.job_rank(call.detail)
                      : TraceRecord::kNobody,
          .kind = is_point_to_point(call.kind) ? TraceRecord::kTransfer : TraceRecord::kCollective},
      place_(file_.add(record_)) {}

TracedCall::~TracedCall() {
  if (record_.outcome == TraceRecord::kDone) return;
  record_.end_ns = file_.now_ns();
  record_.outcome = TraceRecord::kFailed;
  file_.rewrite(place_, record_);
}

void TracedCall::end_pass(bool has_moved, bool is_done) {
  if (!has_moved) return;
  const uint64_t now_ns = file_.now_ns();
  record_.moving_ns += now_ns - pass_began_ns_;
  if (!is_done) return;
  record_.end_ns = now_ns;
  record_.outcome = TraceRecord::kDone;
  file_.rewrite(place_, record_);
}

void TracedCall::note_awaited(uint32_t job_rank) {
  record_.awaited = job_rank;
  record_.end_ns = file_.now_ns();
  file_.rewrite(place_, record_);
}

}  // namespace hccl4py::engine
