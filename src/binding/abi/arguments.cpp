#include "abi/arguments.h"
#include "abi/group.h"

#include <algorithm>
#include <cstring>

#include "abi/buffer.h"

namespace hccl4py {
namespace {

nb::object to_index(nb::handle object, const char* name) {
  if (PyIndex_Check(object.ptr()) == 0)
    raise(PyExc_TypeError, name, " must be an integer, not ", type_name_of(object));
  return steal_or_raise(PyNumber_Index(object.ptr()));
}

bool is_void_pointer(nb::handle object) {
  static constinit ForeignType type("ctypes", "c_void_p");
  return type.includes(object);
}

// A tensor of one integer has __index__ too, so __index__ alone does not make a number. NumPy's
// scalars have __dlpack__, so __dlpack__ alone does not make an array.
bool is_array_like(nb::handle object) {
  return PySequence_Check(object.ptr()) != 0 ||
         (PyNumber_Check(object.ptr()) == 0 && has_attribute(object, "__dlpack__")) ||
         has_attribute(object, "__len__") || has_attribute(object, "data_ptr");
}

// A list or a tuple.
nb::object to_sequence(nb::handle object, const char* name) {
  if (PyList_Check(object.ptr()) || PyTuple_Check(object.ptr())) return nb::borrow(object);
  const nb::object plain =
      has_attribute(object, "tolist") ? object.attr("tolist")() : nb::borrow(object);
  if (PySequence_Check(plain.ptr()) == 0 || PyUnicode_Check(plain.ptr()) ||
      PyBytes_Check(plain.ptr()) || PyByteArray_Check(plain.ptr())) {
    raise(PyExc_TypeError, name, " must be a sequence of integers or an integer array, not ",
          type_name_of(object));
  }
  return steal_or_raise(PySequence_Tuple(plain.ptr()));
}

size_t length_of(nb::handle sequence) {
  return static_cast<size_t>(PySequence_Fast_GET_SIZE(sequence.ptr()));
}

void check_length(nb::handle sequence, const char* name, size_t expected) {
  if (length_of(sequence) != expected) {
    raise(PyExc_ValueError, name, " has ", length_of(sequence),
          " entries where the communicator's size calls for ", expected);
  }
}

// The length is checked each time, because an entry's __index__ can change a list.
nb::object item_of(nb::handle sequence, const char* name, size_t length, size_t index) {
  check_length(sequence, name, length);
  return nb::borrow(PySequence_Fast_GET_ITEM(sequence.ptr(), index));
}

void read_sequence(nb::handle sequence, const char* name, size_t length, uint64_t* into) {
  for (size_t i = 0; i < length; ++i) into[i] = to_count(item_of(sequence, name, length, i), name);
}

}  // namespace

uint64_t to_unsigned_slowly(nb::handle object, const char* name, uint64_t most) {
  const nb::object index = to_index(object, name);
  if (index < nb::int_(0)) raise(PyExc_ValueError, name, " must not be negative");
  if (index > nb::int_(most))
    raise(PyExc_OverflowError, name, " is too large: its C type holds at most ", most);
  return PyLong_AsUnsignedLongLong(index.ptr());
}

bool to_truth(nb::handle object, const char* name) {
  if (object.is(Py_True)) return true;
  if (PyNumber_Check(object.ptr()) == 0 || is_array_like(object))
    raise(PyExc_TypeError, name, " must be True or False, not ", type_name_of(object));
  return nb::bool_(object).is(Py_True);
}

int32_t to_int32(nb::handle object, const char* name) {
  const nb::object index = to_index(object, name);
  if (index < nb::int_(INT32_MIN) || index > nb::int_(INT32_MAX))
    raise(PyExc_OverflowError, name, " does not fit in 32 bits");
  return nb::cast<int32_t>(index);
}

std::string to_path(nb::handle object) {
  PyObject* encoded = nullptr;
  if (PyUnicode_FSConverter(object.ptr(), static_cast<void*>(&encoded)) == 0)
    throw nb::python_error();
  return nb::steal<nb::bytes>(encoded).c_str();
}

void* to_address_slowly(nb::handle object, const char* name) {
  if (object.is_none()) return nullptr;
  if (is_void_pointer(object)) return to_address(object.attr("value"), name);
  if (is_array_like(object) && !PyUnicode_Check(object.ptr())) {
    raise(PyExc_TypeError, name, " must be an address, not ", type_name_of(object),
          ": the flat API keeps nothing alive. To pass arrays, use hccl4py.Communicator");
  }
  if (PyIndex_Check(object.ptr()) == 0 || PyBool_Check(object.ptr())) {
    raise(PyExc_TypeError, name, " must be an int, a ctypes.c_void_p or None, not ",
          type_name_of(object));
  }
  return reinterpret_cast<void*>(to_unsigned<uintptr_t>(object, name));
}

void throw_cleared(const char* function) {
  throw Failure{HCCL_E_PTR, function,
                OpenGroup::current() != nullptr
                    ? "the handle is empty: its group has not ended, or it has been destroyed"
                    : "the communicator has been destroyed, and its handle is cleared"};
}

bool is_address(nb::handle object) {
  if (PyList_Check(object.ptr()) || PyTuple_Check(object.ptr())) return false;
  if (PyLong_Check(object.ptr()) || object.is_none()) return true;
  return is_void_pointer(object) || (PyIndex_Check(object.ptr()) != 0 && !is_array_like(object));
}

Counts::Counts(size_t length) {
  if (length > small_.size()) large_.resize(length);
}

Counts::Counts(nb::handle object, const char* name, size_t ranks, Shape shape)
    : Counts(shape == Shape::kMatrix ? ranks * ranks : ranks) {
  const size_t length = shape == Shape::kMatrix ? ranks * ranks : ranks;
  if (read_buffer(object, ranks, length)) return;
  const nb::object sequence = to_sequence(object, name);
  const bool is_nested = shape == Shape::kMatrix && length_of(sequence) != 0 &&
                         PySequence_Check(PySequence_Fast_GET_ITEM(sequence.ptr(), 0)) != 0;
  if (!is_nested) {
    read_sequence(sequence, name, length, data());
    return;
  }
  for (size_t row = 0; row < ranks; ++row) {
    read_sequence(to_sequence(item_of(sequence, name, ranks, row), name), name, ranks,
                  data() + row * ranks);
  }
}

// The fast path, for an array of 64-bit integers. False for any other array, or a wrong shape or
// count; the caller then reads entry by entry.
bool Counts::read_buffer(nb::handle object, size_t ranks, size_t length) {
  if (PyObject_CheckBuffer(object.ptr()) == 0) return false;
  const Buffer buffer = Buffer::try_get(object, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT);
  if (!buffer || buffer->itemsize != sizeof(uint64_t) ||
      buffer.bytes() != length * sizeof(uint64_t))
    return false;
  const std::string_view format = buffer.format();
  const bool has_shape = buffer->ndim == 1 || (buffer->ndim == 2 && length != ranks &&
                                               buffer->shape[0] == buffer->shape[1]);
  if (!has_shape || format.size() != 1 ||
      std::string_view("lLqQ").find(format[0]) == std::string_view::npos)
    return false;
  std::memcpy(data(), buffer->buf, buffer.bytes());
  return std::all_of(data(), data() + length, [](uint64_t count) { return count <= INT64_MAX; });
}

}  // namespace hccl4py
