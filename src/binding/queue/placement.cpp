#include "queue/placement.h"

#include <algorithm>

#include "hooks.h"
#include "queue/staging.h"

namespace hccl4py {
namespace {

void check_reachable(const Array& on_device) {
  if (!the_library.is_engine() || on_device.bytes() == 0) return;
  aclrtPtrAttributes attributes{};
  the_library.aclrtPointerGetAttributes(on_device.data, &attributes);
  if (attributes.location.type != ACL_MEM_LOCATION_TYPE_DEVICE) {
    raise(PyExc_ValueError, on_device.name,
          " is on an NPU, but the back end is the host engine; unset HCCL4PY_BACKEND, or move it "
          "to the CPU");
  }
}

void check_on_device(const Array& array, int32_t device, bool is_stream_given) {
  if (*array.device != device) {
    raise(PyExc_ValueError, array.name, " is on device ", *array.device,
          ", but this communicator is on device ", device, "; move it there");
  }
  if (array.kind != Array::Kind::kDeviceArray) check_reachable(array);
  // DLPack has no way to name an NPU's stream, so the work that makes the array cannot be awaited.
  if (array.kind == Array::Kind::kOther && !is_stream_given && !backend().reaches_host_memory) {
    raise(PyExc_ValueError, array.name,
          " is another library's array on an NPU; pass the stream that works on it as stream=");
  }
}

// Why the operand cannot go on the caller's stream; null if it can.
const char* need_for_staging(const Operand& operand) {
  const Array& array = operand.array;
  if (!array || array.bytes() == 0) return nullptr;
  if (!array.device && !backend().reaches_host_memory)
    return "is in host memory; use comm.empty or an NPU tensor";
  if (operand.widens || operand.divisor != 1)
    return "is to be averaged, which a chip cannot do; sum, and divide on that stream";
  if (array.layout) return "is not C-contiguous; pass a contiguous array";
  return operand.must_stage || !array.is_packed()
             ? "has to be copied, as one of a list or for working in place"
             : nullptr;
}

}  // namespace

void check_placement(Operands operands, int32_t device, bool is_stream_given) {
  for (const Operand& operand : operands) {
    for (const Array& piece : operand.array.pieces()) {
      if (piece.device) check_on_device(piece, device, is_stream_given);
    }
    if (const char* const reason = is_stream_given ? need_for_staging(operand) : nullptr)
      raise(PyExc_ValueError, "stream= does not allow staging, but ", operand.array.name, " ",
            reason);
  }
}

bool has_npu_tensor(Operands operands) {
  return std::ranges::any_of(operands,
                             [](const Operand& operand) { return operand.array.is_npu_tensor(); });
}

nb::list tensors_written_by(Operands operands) {
  nb::list tensors;
  for (const Operand& operand : operands) {
    for (const Array& piece : operand.array.pieces()) {
      if (operand.is_written && is_torch_tensor(piece)) tensors.append(piece.object);
    }
  }
  return tensors;
}

void NpuStaging::stage(Operands operands) {
  for (Operand& operand : operands) {
    if (!operand.array.is_npu_tensor() || operand.array.count == 0) continue;
    Result result{{}, operand.array.object, std::exchange(operand.divisor, 1)};
    if (!operand.array.is_packed() || operand.must_stage || operand.widens) {
      for (const Array& piece : operand.array.pieces()) result.tensors.append(piece.object);
      result.staged = hooks.pack_on_npu(result.tensors, operand.widens);
      operand = Operand(result.staged, operand.array.name,
                        operand.is_written ? Role::kOutput : Role::kInput);
    }
    if (operand.is_written && (!result.tensors.empty() || result.divisor != 1))
      results_.push_back(std::move(result));
  }
}

bool NpuStaging::deliver() const {
  for (const Result& result : results_)
    hooks.unpack_on_npu(result.tensors, result.staged, result.divisor);
  return !results_.empty();
}

}  // namespace hccl4py
