#include "arrays/array.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "abi/failure.h"
#include "arrays/device_memory.h"
#include "arrays/dlpack.h"
#include "arrays/tensor.h"
#include "hooks.h"

namespace hccl4py {
namespace {

void check_writable(const Array& array, Role role, bool is_writable) {
  if (role == Role::kOutput && !is_writable) {
    raise(PyExc_ValueError, array.name,
          " is read-only, but the result is written to it; pass a writable array, as out if the "
          "method has one");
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
ForeignType numpy_scalar_type("numpy", "generic");
ForeignType numpy_number_type("numpy", "number");
ForeignType numpy_bool_type("numpy", "bool_");
ForeignType jax_array_type("jax", "Array");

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
    PyObject* dtype;  // Owned, so that no other dtype can reuse its address.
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
  check_writable(array, role, (numpy.flags & NumpyArray::kWritable) != 0);
  array.kind = Array::Kind::kNumpy;
  array.data = numpy.data;
  array.count = 1;
  for (int i = 0; i < numpy.dimensions; ++i) array.count *= static_cast<size_t>(numpy.shape[i]);
  if ((numpy.flags & NumpyArray::kCContiguous) == 0) [[unlikely]]
    set_shape(array, {numpy.shape, static_cast<size_t>(numpy.dimensions)}, numpy.strides, 1);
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

void describe_buffer(Array& array, Role role) {
  const Buffer& buffer = array.buffer;
  const std::string_view format = buffer.format();
  const auto bytes = static_cast<size_t>(buffer->itemsize);
  bool is_field_name = false;
  for (const char code : format) {
    is_field_name ^= code == ':';
    if (!is_field_name && code == 'O') refuse_objects(array);
    if (!is_field_name && (code == '>' || code == '!') && bytes > 1) refuse_byte_order(array);
  }
  if (buffer->suboffsets != nullptr)
    raise(PyExc_ValueError, array.name, " is an array of pointers; pass a copy");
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
  if (!buffer.is_c_contiguous())
    set_shape(array, {buffer->shape, static_cast<size_t>(buffer->ndim)}, buffer->strides, 1);
}

void describe_bytes(Array& array, Role role) {
  static const Element& byte = Element::named("uint8", 1);
  array.buffer = Buffer::get(array.object, PyBUF_SIMPLE);
  check_writable(array, role, array.buffer->readonly == 0);
  array.element = &byte;
  array.data = static_cast<std::byte*>(array.buffer->buf);
  array.count = array.buffer.bytes();
}

// The capsule is kept, not consumed, so it frees the tensor itself.
void describe_dlpack(Array& array, Role role) {
  array.keeper = hooks.export_dlpack(array.object, array.name);
  PyObject* const capsule = array.keeper.ptr();
  const dlpack::Tensor* tensor = nullptr;
  if (PyCapsule_IsValid(capsule, "dltensor_versioned") != 0) {
    const auto* const versioned =
        static_cast<dlpack::VersionedTensor*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
    if (versioned->major != 1) {
      raise(PyExc_ValueError, array.name, " uses DLPack version ", versioned->major,
            ", whose layout hccl4py does not know; it takes version 1");
    }
    check_writable(array, role,
                   (versioned->flags & (versioned->kReadOnly | versioned->kCopied)) == 0);
    tensor = &versioned->tensor;
  } else {
    // An unversioned capsule has no read-only flag, and JAX's arrays are immutable.
    check_writable(array, role, !jax_array_type.has_instance(array.object));
    tensor = static_cast<dlpack::Tensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
    if (tensor == nullptr) throw nb::python_error();
  }
  // torch_npu uses kExtension, which predates DLPack's kAscend.
  if (tensor->device_type == dlpack::kExtension || tensor->device_type == dlpack::kAscend) {
    array.device = tensor->device_id;
  } else if (tensor->device_type != dlpack::kCpu && tensor->device_type != dlpack::kCudaHost) {
    raise(PyExc_ValueError, array.name, " is on another device (DLPack device type ",
          tensor->device_type, "); move it to the CPU or this rank's NPU");
  }
  read_dlpack(array, *tensor);
  if (array.device && array.layout)
    raise(PyExc_ValueError, array.name,
          " is on an NPU and is not C-contiguous; pass a contiguous one");
}

// The buffer protocol has no code for some types that DLPack has, such as bfloat16.
bool take_buffer(Array& array) {
  if (PyObject_CheckBuffer(array.object.ptr()) == 0) return false;
  const auto get = has_attribute(array.object, "__dlpack__") ? Buffer::try_get : Buffer::get;
  array.buffer = get(array.object, PyBUF_FULL_RO);
  return static_cast<bool>(array.buffer);
}

[[gnu::noinline]] void describe_otherwise(Array& array, Role role) {
  const nb::handle object = array.object;
  if (PyBytes_CheckExact(object.ptr()) || PyByteArray_CheckExact(object.ptr())) {
    describe_bytes(array, role);
  } else if (nb::isinstance<DeviceMemory>(object)) {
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
  } else if (role == Role::kInput && is_numpy_scalar(object)) {
    array = Array(object.attr("__array__")(), array.name, role);
  } else if (is_plain_tensor(object)) {
    describe_plain_tensor(array);
  } else if (nb::isinstance<JoinedArrays>(object)) {
    const char* const name = array.name;
    for (const nb::handle member : nb::list(nb::cast<JoinedArrays&>(object).members))
      array.append(Array(member, name, role));
    array.is_by_rank = nb::cast<JoinedArrays&>(object).is_by_rank;
  } else if (has_attribute(object, "data_ptr") && has_attribute(object, "is_conj")) {
    describe_any_tensor(array);
  } else if (take_buffer(array)) {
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
    describe_plain_tensor(*this);
  } else {
    describe_otherwise(*this, role);
  }
  if (layout && role == Role::kOutput && layout->overlaps_itself()) [[unlikely]]
    raise(PyExc_ValueError, name,
          " has elements that overlap, so the result cannot be written to it; pass a copy");
}

void Array::append(Array member) {
  if (members.empty()) {
    Array joined;
    joined.name = member.name;
    joined.object = member.object;
    joined.element = member.element;
    joined.device = member.device;
    joined.kind = member.is_npu_tensor() ? Kind::kTensor : Kind::kOther;
    joined.count = count;
    if (*this) joined.members.push_back(std::move(*this));
    *this = std::move(joined);
  }
  count += member.count;
  members.push_back(std::move(member));
}

void set_shape(Array& array, std::span<const int64_t> shape, const int64_t* strides,
               size_t stride_bytes) {
  const size_t element_bytes = array.element->bytes;
  bool is_contiguous = true;
  bool is_too_large = false;
  size_t bytes = element_bytes;
  array.count = 1;
  for (size_t i = shape.size(); i-- > 0;) {
    is_contiguous &= strides == nullptr || shape[i] == 1 ||
                     static_cast<size_t>(strides[i]) * stride_bytes == bytes;
    is_too_large |= __builtin_mul_overflow(bytes, static_cast<size_t>(shape[i]), &bytes);
    array.count *= static_cast<size_t>(shape[i]);
  }
  if ((is_too_large || bytes > PTRDIFF_MAX / 4) && std::ranges::count(shape, 0) == 0)
    raise(PyExc_ValueError, array.name, " is larger than any memory");
  array.layout.reset();
  if (is_contiguous) return;
  std::vector<Layout::Axis> axes;
  axes.reserve(shape.size());
  for (size_t i = 0; i < shape.size(); ++i)
    axes.push_back(
        {static_cast<size_t>(shape[i]), strides[i] * static_cast<ptrdiff_t>(stride_bytes)});
  array.layout = Layout::of(axes, element_bytes);
}

void read_dlpack(Array& array, const dlpack::Tensor& tensor) {
  if (tensor.bits * tensor.lanes % 8 != 0)
    raise(PyExc_TypeError, array.name, " has elements smaller than a byte; view it as uint8");
  array.element = &element_of_dlpack(tensor);
  array.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  set_shape(array, {tensor.shape, static_cast<size_t>(tensor.dimensions)}, tensor.strides,
            array.element->bytes);
}

void Array::pack(std::byte* packed) const {
  if (layout) return layout->pack(packed, data);
  if (count != 0) std::memcpy(packed, data, bytes());
}

void Array::unpack(const std::byte* packed) const {
  if (layout) return layout->unpack(data, packed);
  if (count != 0) std::memcpy(data, packed, bytes());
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
  return PyLong_Check(object.ptr()) || PyFloat_Check(object.ptr()) ||
         PyComplex_Check(object.ptr()) || numpy_number_type.includes(object) ||
         numpy_bool_type.includes(object);
}

bool is_numpy_scalar(nb::handle object) { return numpy_scalar_type.includes(object); }

}  // namespace hccl4py
