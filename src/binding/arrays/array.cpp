#include "arrays/array.h"

#include <array>

#include "abi/failure.h"
#include "arrays/device_memory.h"
#include "arrays/dlpack.h"
#include "hooks.h"

namespace hccl4py {
namespace {

[[noreturn]] void refuse_strided(const Array& array) {
  raise(
      PyExc_ValueError, array.name,
      " is not C-contiguous; pass a contiguous copy (numpy.ascontiguousarray, Tensor.contiguous)");
}

void check_writable(const Array& array, Role role, bool is_writable) {
  if (role == Role::kOutput && !is_writable) {
    raise(PyExc_ValueError, array.name,
          " is read-only, but the result is written to it; pass a writable array");
  }
}

[[noreturn]] void refuse_objects(const Array& array) {
  raise(PyExc_TypeError, array.name,
        " holds Python objects; send those with broadcast_object or all_gather_object");
}

[[noreturn]] void refuse_byte_order(const Array& array) {
  raise(PyExc_ValueError, array.name,
        " has foreign byte order; convert it with .astype(dtype.newbyteorder('='))");
}

ForeignType ndarray_type("numpy", "ndarray");
ForeignType tensor_type("torch", "Tensor");
ForeignType parameter_type("torch.nn", "Parameter");

// The public head of a NumPy array, the same in NumPy 1 and 2. Reading it is ten times cheaper than
// the buffer protocol, which also cannot describe bfloat16.
struct NumpyArray {
  static constexpr int kCContiguous = 0x1;
  static constexpr int kWritable = 0x400;

  PyObject head;
  std::byte* data;
  int dimensions;
  const Py_ssize_t* shape;
  const Py_ssize_t* strides;
  PyObject* base;
  PyObject* dtype;
  int flags;
};

[[gnu::cold, gnu::noinline]] const Element& look_up_dtype(const Array& array, nb::handle dtype) {
  if (nb::cast<bool>(dtype.attr("hasobject"))) refuse_objects(array);
  if (!nb::cast<bool>(dtype.attr("isnative"))) refuse_byte_order(array);
  return Element::named(text_of(dtype), nb::cast<size_t>(dtype.attr("itemsize")));
}

const Element& element_of_dtype(const Array& array, nb::handle dtype) {
  struct Entry {
    PyObject* dtype;  // Owned, so that its address cannot come to mean another.
    const Element* element;
  };
  static std::array<Entry, 61> cache{};
  Entry& entry = cache[reinterpret_cast<uintptr_t>(dtype.ptr()) % cache.size()];
  if (entry.dtype == dtype.ptr()) [[likely]]
    return *entry.element;
  const Element& element = look_up_dtype(array, dtype);
  Py_XDECREF(std::exchange(entry, {dtype.inc_ref().ptr(), &element}).dtype);
  return element;
}

void describe_numpy(Array& array, Role role) {
  const auto& numpy = *reinterpret_cast<const NumpyArray*>(array.object.ptr());
  array.element = &element_of_dtype(array, numpy.dtype);
  if ((numpy.flags & NumpyArray::kCContiguous) == 0) refuse_strided(array);
  check_writable(array, role, (numpy.flags & NumpyArray::kWritable) != 0);
  array.kind = Array::Kind::kNumpy;
  array.data = numpy.data;
  array.count = 1;
  for (int i = 0; i < numpy.dimensions; ++i) array.count *= static_cast<size_t>(numpy.shape[i]);
}

[[gnu::cold, gnu::noinline]] const Element& look_up_dlpack_type(const dlpack::Tensor& tensor) {
  constexpr std::array kFamilies{"int", "uint", "float", "handle", "bfloat", "complex"};
  constexpr std::array kNames{
      "bool",          "float8_e3m4",     "float8_e4m3", "float8_e4m3b11fnuz",
      "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz",
      "float8_e8m0fnu"};
  std::string name = "dlpack" + std::to_string(tensor.code) + "_" + std::to_string(tensor.bits);
  if (tensor.code < kFamilies.size()) {
    name = kFamilies[tensor.code] + std::to_string(tensor.bits);
  } else if (tensor.code < kFamilies.size() + kNames.size()) {
    name = kNames[tensor.code - kFamilies.size()];
  }
  if (tensor.lanes != 1) name += "x" + std::to_string(tensor.lanes);
  return Element::named(name, size_t{tensor.bits} * tensor.lanes / 8);
}

const Element& element_of_dlpack(const dlpack::Tensor& tensor) {
  static std::array<std::pair<uint32_t, const Element*>, 61> cache{};
  const uint32_t key = uint32_t{tensor.lanes} << 16 | uint32_t{tensor.bits} << 8 | tensor.code;
  auto& entry = cache[key % cache.size()];
  if (entry.second == nullptr || entry.first != key) [[unlikely]]
    entry = {key, &look_up_dlpack_type(tensor)};
  return *entry.second;
}

void read_dlpack(Array& array, const dlpack::Tensor& tensor) {
  if (tensor.bits * tensor.lanes % 8 != 0)
    raise(PyExc_TypeError, array.name, " has elements smaller than a byte; view it as uint8");
  array.element = &element_of_dlpack(tensor);
  array.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  array.count = 1;
  bool is_contiguous = true;
  for (int32_t i = tensor.dimensions - 1; i >= 0; --i) {
    is_contiguous &= tensor.strides == nullptr || tensor.shape[i] == 1 ||
                     tensor.strides[i] == static_cast<int64_t>(array.count);
    array.count *= static_cast<size_t>(tensor.shape[i]);
  }
  if (!is_contiguous && array.count != 0) refuse_strided(array);
}

// Any tensor, an NPU's included, by its attributes.
[[gnu::noinline]] void describe_tensor_slowly(Array& array, Role role) {
  const nb::object found = hooks.describe_tensor(array.object, array.name, role == Role::kOutput);
  array.data = reinterpret_cast<std::byte*>(nb::cast<uintptr_t>(found[0]));
  array.count = nb::cast<size_t>(found[1]);
  array.element = &Element::named(text_of(found[2]), nb::cast<size_t>(found[3]));
  if (!found[4].is_none()) array.device = nb::cast<int32_t>(found[4]);
  array.kind = Array::Kind::kTensor;
}

struct TorchInterface {
  const dlpack::ExchangeApi* api = nullptr;
  PyObject* is_neg = nullptr;
  PyObject* requires_grad = nullptr;  // The descriptor, which saves looking it up each time.
};

TorchInterface find_torch_interface() {
  const nb::handle type = reinterpret_cast<PyObject*>(tensor_type.known());
  TorchInterface found{nullptr, immortal(type.attr("is_neg")).ptr(),
                       immortal(type.attr("requires_grad")).ptr()};
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") != 0) {
    const auto* const api = static_cast<dlpack::ExchangeApi*>(
        PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (api->major == 1 && api->view != nullptr) found.api = api;
  }
  return found;
}

const TorchInterface& torch_interface() {
  static constinit TorchInterface torch;
  if (torch.is_neg == nullptr) torch = find_torch_interface();
  return torch;
}

// A plain CPU tensor, through torch's C interface. Anything unusual takes the slow way, which has
// the explanations.
[[gnu::noinline]] void describe_tensor(Array& array, Role role) {
  const auto [api, is_neg, requires_grad] = torch_interface();
  dlpack::Tensor tensor{};
  if (api == nullptr || api->view(array.object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return describe_tensor_slowly(array, role);
  }
  if (tensor.device_type != dlpack::kCpu || tensor.data == nullptr)
    return describe_tensor_slowly(array, role);
  read_dlpack(array, tensor);
  array.kind = Array::Kind::kTensor;
  PyObject* const object = array.object.ptr();
  const auto holds = [](PyObject* answer) { return steal_or_raise(answer).is(Py_True); };
  if (array.element->kind == Element::kComplex ||
      holds(PyObject_Vectorcall(is_neg, &object, 1, nullptr)) ||
      (role == Role::kOutput &&
       holds(Py_TYPE(requires_grad)->tp_descr_get(requires_grad, object, nullptr)))) {
    describe_tensor_slowly(array, role);
  }
}

void describe_buffer(Array& array, Role role) {
  array.buffer = Buffer::get(array.object, PyBUF_FULL_RO);
  const Buffer& buffer = array.buffer;
  const std::string_view format = buffer.format();
  const auto bytes = static_cast<size_t>(buffer->itemsize);
  bool is_field_name = false;
  for (const char code : format) {
    is_field_name ^= code == ':';
    if (!is_field_name && code == 'O') refuse_objects(array);
    if (!is_field_name && (code == '>' || code == '!') && bytes > 1) refuse_byte_order(array);
  }
  if (!buffer.is_c_contiguous()) refuse_strided(array);
  check_writable(array, role, buffer->readonly == 0);

  const auto is_one_of = [&](std::string_view codes) {
    return format.size() == 1 && codes.find(format[0]) != std::string_view::npos;
  };
  const char* const family = is_one_of("bhilqn")                ? "int"
                             : is_one_of("BHILQNc")             ? "uint"
                             : is_one_of("efd")                 ? "float"
                             : format == "Zf" || format == "Zd" ? "complex"
                                                                : nullptr;
  const std::string name = family != nullptr ? family + std::to_string(8 * bytes)
                           : format == "?"   ? "bool"
                                             : std::string(format);
  array.element = &Element::named(name, bytes);
  array.data = static_cast<std::byte*>(buffer->buf);
  array.count = bytes == 0 ? 0 : buffer.bytes() / bytes;
}

// The capsule is kept, not consumed, so it frees the tensor itself.
void describe_dlpack(Array& array, Role role) {
  array.keeper = hooks.export_dlpack(array.object, array.name);
  PyObject* const capsule = array.keeper.ptr();
  const dlpack::Tensor* tensor = nullptr;
  if (PyCapsule_IsValid(capsule, "dltensor_versioned") != 0) {
    const auto* const versioned =
        static_cast<dlpack::VersionedTensor*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
    check_writable(array, role,
                   (versioned->flags & (versioned->kReadOnly | versioned->kCopied)) == 0);
    tensor = &versioned->tensor;
  } else {
    tensor = static_cast<dlpack::Tensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
    if (tensor == nullptr) throw nb::python_error();
  }
  if (tensor->device_type == dlpack::kExtension) {
    array.device = tensor->device_id;
  } else if (tensor->device_type != dlpack::kCpu && tensor->device_type != dlpack::kCudaHost) {
    raise(PyExc_ValueError, array.name, " is on another device (DLPack device type ",
          tensor->device_type, "); move it to the CPU or this rank's NPU");
  }
  read_dlpack(array, *tensor);
}

[[gnu::noinline]] void describe_otherwise(Array& array, Role role) {
  const nb::handle object = array.object;
  PyTypeObject* const type = Py_TYPE(object.ptr());
  if (nb::isinstance<DeviceMemory>(object)) {
    const auto& memory = nb::cast<const DeviceMemory&>(object);
    memory.check_process();
    array.data = static_cast<std::byte*>(memory.address);
    array.count = memory.count;
    array.element = memory.element;
    array.device = memory.device;
    array.kind = Array::Kind::kDeviceArray;
  } else if (ndarray_type.includes(object)) {
    if (has_attribute(object, "_mask"))
      raise(PyExc_TypeError, array.name,
            " is a masked array, whose mask would be ignored; pass .filled() or .data");
    describe_numpy(array, role);
  } else if (tensor_type.find() != nullptr &&
             (type == tensor_type.known() || type == parameter_type.find())) {
    describe_tensor(array, role);
  } else if (has_attribute(object, "data_ptr") && has_attribute(object, "is_conj")) {
    describe_tensor_slowly(array, role);
  } else if (PyObject_CheckBuffer(object.ptr()) != 0) {
    describe_buffer(array, role);
  } else if (has_attribute(object, "__dlpack__")) {
    describe_dlpack(array, role);
  } else {
    raise(PyExc_TypeError, array.name,
          " must be an array (NumPy, torch, or anything with the buffer protocol or DLPack), not ",
          type_name_of(object));
  }
}

}  // namespace

Array::Array(nb::handle source, const char* argument, Role role)
    : name(argument), object(nb::borrow(source)) {
  const PyTypeObject* const type = Py_TYPE(source.ptr());
  if (type == ndarray_type.known()) {
    describe_numpy(*this, role);
  } else if (type == tensor_type.known()) {
    describe_tensor(*this, role);
  } else {
    describe_otherwise(*this, role);
  }
}

bool Array::is_torch_tensor() const {
  return kind == Kind::kTensor && tensor_type.includes(object);
}

void Array::refresh_address() {
  if (device || count == 0 || !is_torch_tensor()) return;
  const dlpack::ExchangeApi* const api = torch_interface().api;
  dlpack::Tensor tensor{};
  if (api == nullptr || api->view(object.ptr(), &tensor) != 0) return PyErr_Clear();
  if (tensor.data != nullptr) data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}

nb::handle Array::numpy_owner() const {
  PyObject* owner = object.ptr();
  for (PyObject* base = owner; base != nullptr && ndarray_type.includes(base);
       base = reinterpret_cast<NumpyArray*>(base)->base) {
    owner = base;
  }
  return owner;
}

Array host_array(nb::handle source, const char* argument, Role role) {
  Array array(source, argument, role);
  if (array.device) raise(PyExc_TypeError, argument, " must be in host memory");
  return array;
}

bool is_number(nb::handle object) {
  const PyTypeObject* const type = Py_TYPE(object.ptr());
  if (type == ndarray_type.known() || type == tensor_type.known() ||
      PyNumber_Check(object.ptr()) == 0)
    return false;
  return hooks.is_number(object).is(Py_True);
}

}  // namespace hccl4py
