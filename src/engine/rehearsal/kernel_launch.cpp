#include "rehearsal/kernel_launch.h"

#include "runtime/operands.h"
#include "support/settings.h"

namespace hccl4py::engine::rehearsal {
namespace {

constexpr const char* kWhyKernelsBlock =
    "A chip would have queued the kernel and gone on, but rehearsal computes it in the calling "
    "thread. So if the other ranks wait for what this thread does next, such as a barrier on Gloo, "
    "the deadlock is rehearsal's and not the program's; do that on the host before the kernel";

// One kernel's wait, which its caller may make in slices.
struct KernelWait {
  uint64_t stream;
  uint64_t position;
  Instant since = Clock::now();
  StallWarning warning{};
};

void resolve_operand(Operands& resolved, Hccl4pyKernelOperand& operand) {
  thread_local std::vector<Layout::Axis> axes;
  axes.clear();
  size_t extent = operand.elementBytes;
  for (int32_t i = 0; i < operand.dimensions; ++i) {
    if (operand.shape[i] < 0 || operand.strides[i] < 0)
      fail(HCCL_E_PARA, operand.name, " has a negative length or stride");
    if (operand.shape[i] == 0) return;
    axes.push_back({static_cast<size_t>(operand.shape[i]),
                    operand.strides[i] * static_cast<ptrdiff_t>(operand.elementBytes)});
    extent += (axes.back().length - 1) * axes.back().stride;
  }
  operand.data = resolved.resolve_strictly(operand.name, operand.address, extent,
                                           operand.isWritten ? Access::kWrite : Access::kRead, 1,
                                           Layout::of(axes, operand.elementBytes));
  if (operand.isWritten && operand.isRead) resolved.add_read();
}

bool await_stream(Stream& stream, const char* name, Timeout timeout) {
  thread_local std::optional<KernelWait> current;
  const uint64_t position = stream.queued();
  if (timeout == Duration::zero()) return stream.has_reached(position);
  if (!current || current->stream != stream.identity() || current->position != position)
    current = KernelWait{stream.identity(), position};
  while (!stream.wait(position, timeout.value_or(100ms))) {
    if (const Duration waited = Clock::now() - current->since; current->warning.is_due(waited)) {
      warn(concat("the kernel ", name, " has waited ", whole_seconds(waited), " s for stream ",
                  stream.identity(), ". ", kWhyKernelsBlock));
    }
    if (timeout) return false;
  }
  try {
    stream.throw_failure();
  } catch (const Error& error) {
    if (error.result() != HCCL_E_TIMEOUT) throw;
    fail(error.result(), error.what(), ". The kernel ", name, " was waiting for it. ",
         kWhyKernelsBlock);
  }
  return true;
}

}  // namespace

bool begin_kernel(Stream& stream, const char* name, std::span<Hccl4pyKernelOperand> operands,
                  Timeout timeout) {
  if (!rehearsing()) fail(HCCL_E_NOT_SUPPORT, "only rehearsal has kernels; set HCCL4PY_CHIP");
  Operands resolved(name, Operands::Rule::kMemoryOfAnyDevice);
  for (Hccl4pyKernelOperand& operand : operands) resolve_operand(resolved, operand);
  RaceChecker& races = RaceChecker::instance();
  races.check(resolved.uses(), stream.identity());
  // The program has not asked for this wait, so the host learns nothing from it.
  if (!stream.is_idle() && !await_stream(stream, name, timeout)) return false;
  stream.throw_failure();
  races.record(resolved.uses(), stream.identity());
  return true;
}

}  // namespace hccl4py::engine::rehearsal
