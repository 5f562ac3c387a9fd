#include "abi/chip_trace.h"

#include <optional>

#include "abi/failure.h"
#include "fork.h"
#include "launchers.h"
#include "trace_file.h"

namespace hccl4py {
namespace {

// A wait is attributed to the thread's last launch.
struct Latest {
  TraceRecord record;
  uint64_t place = 0;
};
thread_local Latest latest;

// HCCL knows only the rank in a communicator, so the launcher's rank is preferred.
uint32_t job_rank_or(uint32_t rank) {
  for (const Launcher& launcher : kLaunchers) {
    if (const char* const given = std::getenv(launcher.rank))
      return static_cast<uint32_t>(std::strtoul(given, nullptr, 10));
  }
  return rank;
}

void add_latest(TraceRecord::Kind kind) {
  latest.record.kind = kind;
  latest.record.begin_ns = chip_trace->now_ns();
  latest.record.end_ns = 0;
  latest.record.outcome = TraceRecord::kUnfinished;
  latest.place = chip_trace->add(latest.record);
}

void end_latest() {
  latest.record.end_ns = chip_trace->now_ns();
  latest.record.outcome =
      std::uncaught_exceptions() == 0 ? TraceRecord::kDone : TraceRecord::kFailed;
  if (latest.record.kind != TraceRecord::kNone) chip_trace->rewrite(latest.place, latest.record);
}

}  // namespace

void open_chip_trace() {
  const std::string_view directory = TraceFile::directory();
  auto& file = per_process<std::optional<TraceFile>>();
  if (directory.empty() || file || library().is_engine()) return;
  try {
    chip_trace = &file.emplace(directory);
  } catch (const std::system_error& error) {
    throw Failure{HCCL_E_OPEN_FILE_FAILURE, "",
                  "cannot write a trace in HCCL4PY_TRACE's folder: " + error.code().message()};
  }
}

void TracedLaunch::begin(const char* function, HcclComm comm, uint64_t bytes) {
  uint32_t rank = 0;
  if (comm != nullptr) the_library.HcclGetRankId(comm, &rank);
  const std::string name = comm != nullptr ? name_of(comm).value_or("") : "";
  latest.record = {.bytes = bytes,
                   .communicator = chip_trace->intern_communicator(name, name, {}),
                   .call = chip_trace->intern(function),
                   .rank = job_rank_or(rank)};
  add_latest(TraceRecord::kLaunch);
}

void TracedLaunch::end() { end_latest(); }

void TracedWait::begin() {
  constexpr uint64_t kLongestGapNs = 1'000'000;
  const TraceRecord& last = latest.record;
  if (last.kind == TraceRecord::kLaunch || (last.kind == TraceRecord::kSynchronise &&
                                            chip_trace->now_ns() - last.end_ns > kLongestGapNs))
    add_latest(TraceRecord::kSynchronise);
}

void TracedWait::end() { end_latest(); }

}  // namespace hccl4py
