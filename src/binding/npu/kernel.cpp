#include "npu/kernel.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <set>
#include <tuple>

#include "abi/waiting.h"
#include "arrays/tensor.h"

namespace hccl4py {
namespace {

// What a kernel needs of torch and torch_npu, looked up once.
struct NpuInterface {
  const dlpack::ExchangeApi* api;
  nb::handle device_type, cpu, empty, empty_keywords, current_stream, current_device;
  nb::handle is_neg, is_conj, is_contiguous, storage, storage_offset;
  std::vector<nb::handle> devices{};

  nb::handle device(int32_t index) {
    while (devices.size() <= static_cast<size_t>(index))
      devices.push_back(immortal(device_type("npu", devices.size())));
    return devices[index];
  }
};

NpuInterface& npu() {
  static NpuInterface* found = nullptr;
  if (found != nullptr) return *found;
  const nb::module_ torch = nb::module_::import_("torch");
  const nb::module_ runtime = nb::module_::import_("torch_npu._C");
  const nb::object tensor = torch.attr("Tensor");
  return *(found = new NpuInterface{
               torch_exchange_api(), immortal(torch.attr("device")),
               immortal(torch.attr("device")("cpu")), immortal(torch.attr("empty")),
               immortal(nb::make_tuple("dtype", "device")),
               immortal(runtime.attr("_npu_getCurrentRawStreamNoWait")),
               immortal(nb::module_::import_("torch_npu.npu").attr("current_device")),
               immortal(tensor.attr("is_neg")), immortal(tensor.attr("is_conj")),
               immortal(tensor.attr("is_contiguous")), immortal(tensor.attr("untyped_storage")),
               immortal(tensor.attr("storage_offset"))});
}

// A copy that lasts as long as the process, since the engine keeps the pointers to names.
const char* lasting(const std::string& text) {
  static auto& texts = *new std::set<std::string>;
  return texts.insert(text).first->c_str();
}

nb::object ask(nb::handle method, nb::handle tensor) {
  PyObject* const object = tensor.ptr();
  return steal_or_raise(PyObject_Vectorcall(method.ptr(), &object, 1, nullptr));
}

bool holds(nb::handle method, nb::handle tensor) { return ask(method, tensor).is(Py_True); }

// torch_npu makes a device's streams when the device is first used.
aclrtStream current_stream(int32_t device) {
  auto address = nb::cast<uintptr_t>(npu().current_stream(device));
  if (address == 0) {
    const nb::object runtime = nb::module_::import_("torch_npu.npu");
    const nb::object before = npu().current_device();
    runtime.attr("set_device")(device);
    address = nb::cast<uintptr_t>(runtime.attr("current_stream")().attr("npu_stream"));
    runtime.attr("set_device")(before);
  }
  return reinterpret_cast<aclrtStream>(address);
}

dlpack::Tensor dlpack_of(nb::handle tensor) {
  dlpack::Tensor found{};
  if (npu().api->view(tensor.ptr(), &found) != 0) throw nb::python_error();
  return found;
}

// A CPU tensor like `like`, on memory that it does not own.
nb::object cpu_view(dlpack::Tensor like, void* data) {
  like.data = data;
  like.device_type = dlpack::kCpu;
  like.device_id = 0;
  like.byte_offset = 0;
  const auto release = [](dlpack::VersionedTensor* self) { delete self; };
  void* object = nullptr;
  if (npu().api->import_managed(new dlpack::VersionedTensor{1, 0, nullptr, release, 0, like},
                                &object) != 0)
    throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(object));
}

struct KernelParameter {
  const char* name;
  bool is_read;
  bool is_written;
  bool may_be_on_host;  // Whatever its shape, as indices may.
};

Hccl4pyKernelOperand operand_of(const dlpack::Tensor& tensor, const KernelParameter& parameter) {
  return {parameter.name,
          static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
          uint64_t{tensor.bits} * tensor.lanes / 8,
          tensor.shape,
          tensor.strides,
          tensor.dimensions,
          parameter.is_read,
          parameter.is_written,
          nullptr};
}

// The bytes from the operand's first element to the end of its last.
uint64_t extent_of(const Hccl4pyKernelOperand& operand) {
  uint64_t elements = 1;
  for (int32_t i = 0; i < operand.dimensions; ++i) {
    if (operand.shape[i] == 0) return 0;
    elements += (operand.shape[i] - 1) * operand.strides[i];
  }
  return elements * operand.elementBytes;
}

bool extents_meet(const Hccl4pyKernelOperand& one, const Hccl4pyKernelOperand& other) {
  const auto first = reinterpret_cast<uintptr_t>(one.address);
  const auto second = reinterpret_cast<uintptr_t>(other.address);
  return first < second ? second - first < extent_of(one) : first - second < extent_of(other);
}

struct Kernel {
  const char* name;
  nb::object function;
  std::vector<KernelParameter> parameters;
};

// One call. Its arguments are visited twice, in the same order: to find the tensors, and to replace
// the tensors with CPU views.
class KernelCall {
 public:
  explicit KernelCall(const Kernel& kernel) : kernel_(kernel) {}

  nb::object run(const nb::tuple& arguments, const nb::dict& keywords) {
    if (arguments.size() > kernel_.parameters.size())
      raise(PyExc_TypeError, kernel_.name, " was given too many arguments");
    for (size_t i = 0; i < arguments.size(); ++i) find_tensors(arguments[i], kernel_.parameters[i]);
    for (const auto [name, value] : keywords) find_tensors(value, parameter_named(name));
    if (device_ < 0) device_ = nb::cast<int32_t>(npu().current_device());
    stream_ = current_stream(device_);
    begin(operands_);

    const nb::object on_cpu = each_of(arguments, &KernelCall::to_cpu);
    nb::dict cpu_keywords;
    for (const auto [name, value] : keywords) cpu_keywords[name] = to_cpu(value);
    return to_npu(
        steal_or_raise(PyObject_Call(kernel_.function.ptr(), on_cpu.ptr(), cpu_keywords.ptr())));
  }

 private:
  struct Tensor {
    nb::handle on_npu;
    dlpack::Tensor description;
    const void* storage;  // The storage's Python object, which lives as long as the storage.
    nb::object on_cpu{};
  };

  static bool is_sequence(nb::handle object) {
    return PyList_Check(object.ptr()) || PyTuple_Check(object.ptr());
  }

  // Converts each item, into a list if `items` is a list, and else into a tuple.
  nb::object each_of(nb::handle items, nb::object (KernelCall::*convert)(nb::handle)) {
    const Py_ssize_t count = PySequence_Fast_GET_SIZE(items.ptr());
    nb::object made =
        steal_or_raise(PyList_Check(items.ptr()) ? PyList_New(count) : PyTuple_New(count));
    for (Py_ssize_t i = 0; i < count; ++i) {
      PySequence_Fast_ITEMS(made.ptr())[i] =
          (this->*convert)(PySequence_Fast_GET_ITEM(items.ptr(), i)).release().ptr();
    }
    return made;
  }

  const KernelParameter& parameter_named(nb::handle name) const {
    for (const KernelParameter& each : kernel_.parameters) {
      if (PyUnicode_CompareWithASCIIString(name.ptr(), each.name) == 0) return each;
    }
    raise(PyExc_TypeError, kernel_.name, " has no argument ", text_of(name));
  }

  void find_tensors(nb::handle value, const KernelParameter& parameter) {
    if (is_sequence(value)) {
      for (const nb::handle item : value) find_tensors(item, parameter);
    } else if (value.type().is(npu().device_type)) {
      if (const nb::object index = value.attr("index"); !index.is_none() && device_ < 0)
        device_ = nb::cast<int32_t>(index);
    } else if (tensor_type.includes(value)) {
      add(value, parameter);
    }
  }

  void add(nb::handle tensor, const KernelParameter& parameter) {
    const dlpack::Tensor found = dlpack_of(tensor);
    const bool is_on_host = found.device_type == dlpack::kCpu;
    if (is_on_host && !parameter.is_written && (found.dimensions == 0 || parameter.may_be_on_host))
      return;
    if (is_on_host || (!tensors_.empty() && found.device_id != device_)) {
      raise(PyExc_RuntimeError, "Expected all tensors to be on the same device, but ",
            parameter.name, " of ", kernel_.name, " is on ", text_of(tensor.attr("device")),
            ", and another argument is on ", is_on_host ? "an NPU" : concat("npu:", device_));
    }
    device_ = found.device_id;
    operands_.push_back(operand_of(found, parameter));
    const nb::object storage = ask(npu().storage, tensor);
    check_storage(tensor, storage, operands_.back());
    tensors_.push_back({tensor, found, storage.ptr()});
    if (parameter.is_written) written_.emplace(storage.ptr(), operands_.size() - 1);
  }

  // FSDP shrinks storages under their tensors. The engine knows only the allocator's segments.
  void check_storage(nb::handle tensor, nb::handle storage,
                     const Hccl4pyKernelOperand& operand) const {
    static constinit Name nbytes("nbytes");
    const uint64_t extent = extent_of(operand);
    if (extent == 0) return;
    const uint64_t needed =
        nb::cast<uint64_t>(ask(npu().storage_offset, tensor)) * operand.elementBytes + extent;
    if (const auto bytes = nb::cast<uint64_t>(storage.attr(*nbytes)()); bytes < needed) {
      raise(PyExc_RuntimeError, operand.name, " of ", kernel_.name, " needs ", needed,
            " bytes, but its storage has been resized to ", bytes);
    }
  }

  void begin(std::span<Hccl4pyKernelOperand> operands) const {
    const auto attempt = [&](int32_t milliseconds) {
      return library().Hccl4pyBeginKernel(stream_, kernel_.name, operands.data(),
                                          static_cast<uint32_t>(operands.size()), milliseconds);
    };
    aclError code = attempt(0);
    while (code == ACL_ERROR_RT_STREAM_SYNC_TIMEOUT) {
      check_signals();
      const WithoutGil released;
      code = attempt(kSliceMs);
    }
    // A RuntimeError, as torch_npu's own kernels raise.
    if (code != ACL_SUCCESS)
      raise(PyExc_RuntimeError, recent_explanation(), " [", kernel_.name, "]");
  }

  nb::object to_cpu(nb::handle value) {
    if (is_sequence(value)) return each_of(value, &KernelCall::to_cpu);
    if (value.type().is(npu().device_type)) return nb::borrow(npu().cpu);
    if (next_ == tensors_.size() || !value.is(tensors_[next_].on_npu)) return nb::borrow(value);
    Tensor& tensor = tensors_[next_];
    const Hccl4pyKernelOperand& operand = operands_[next_++];
    tensor.on_cpu = cpu_view(tensor.description, operand.data);
    // Each view has a storage of its own, so torch cannot see that an input overlaps an output.
    const auto [first, end] = written_.equal_range(tensor.storage);
    if (!operand.isWritten && std::any_of(first, end, [&](const auto& each) {
          return extents_meet(operands_[each.second], operand);
        }))
      tensor.on_cpu = tensor.on_cpu.attr("clone")();
    constexpr uint8_t kComplex = 5;
    if (tensor.description.code == kComplex && holds(npu().is_conj, value))
      tensor.on_cpu = tensor.on_cpu.attr("conj")();
    if (holds(npu().is_neg, value)) tensor.on_cpu = tensor.on_cpu.attr("_neg_view")();
    return tensor.on_cpu;
  }

  nb::object to_npu(nb::handle result) {
    if (is_sequence(result)) return each_of(result, &KernelCall::to_npu);
    if (!tensor_type.includes(result)) return nb::borrow(result);
    for (const Tensor& tensor : tensors_) {
      if (!result.is(tensor.on_cpu)) continue;
      const dlpack::Tensor before = dlpack_of(tensor.on_npu);
      const dlpack::Tensor after = dlpack_of(result);
      if (!std::ranges::equal(std::span(before.shape, before.dimensions),
                              std::span(after.shape, after.dimensions)))
        raise(PyExc_NotImplementedError, kernel_.name,
              " reshapes an argument, which rehearsal cannot follow");
      return nb::borrow(tensor.on_npu);
    }
    return copy_to_npu(result);
  }

  // In C order, as a chip's results are.
  nb::object copy_to_npu(nb::handle result) const {
    static constinit Name shape("shape"), dtype("dtype");
    const std::array<nb::object, 3> owned{result.attr(*shape), result.attr(*dtype),
                                          nb::borrow(npu().device(device_))};
    const std::array arguments{owned[0].ptr(), owned[1].ptr(), owned[2].ptr()};
    nb::object out = steal_or_raise(
        PyObject_Vectorcall(npu().empty.ptr(), arguments.data(), 1, npu().empty_keywords.ptr()));
    const dlpack::Tensor from = dlpack_of(result);
    const dlpack::Tensor to = dlpack_of(out);
    Hccl4pyKernelOperand written = operand_of(to, {"result", false, true, false});
    begin({&written, 1});
    if (written.data == nullptr) return out;
    if (from.data != nullptr && from.device_type == dlpack::kCpu &&
        holds(npu().is_contiguous, result) && !holds(npu().is_conj, result) &&
        !holds(npu().is_neg, result)) {
      size_t bytes = written.elementBytes;
      for (const int64_t length : std::span(to.shape, to.dimensions)) bytes *= length;
      std::memcpy(written.data, static_cast<std::byte*>(from.data) + from.byte_offset, bytes);
    } else {
      cpu_view(to, written.data).attr("copy_")(result);
    }
    return out;
  }

  const Kernel& kernel_;
  std::vector<Tensor> tensors_;
  std::vector<Hccl4pyKernelOperand> operands_;  // One for each of tensors_.
  std::multimap<const void*, size_t> written_;  // The written operands' indices, by storage.
  size_t next_ = 0;
  int32_t device_ = -1;
  aclrtStream stream_ = nullptr;
};

}  // namespace

void bind_kernel(nb::module_& module) {
  using Parameters = std::vector<std::tuple<std::string, bool, bool, bool>>;
  nb::class_<Kernel>(module, "_Kernel", nb::is_final())
      .def(
          "__init__",
          [](Kernel* self, const std::string& name, nb::object function,
             const Parameters& parameters) {
            new (self) Kernel{lasting(name), std::move(function), {}};
            for (const auto& [parameter, is_read, is_written, may_be_on_host] : parameters)
              self->parameters.push_back({lasting(parameter), is_read, is_written, may_be_on_host});
          },
          "name"_a, "function"_a, "parameters"_a)
      .def(
          "run",
          [](const Kernel& self, const nb::tuple& arguments, const nb::dict& keywords) {
            return KernelCall(self).run(arguments, keywords);
          },
          "arguments"_a, "keywords"_a);
}

}  // namespace hccl4py
