#include "comm/objects.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "abi/buffer.h"

namespace hccl4py {
namespace {

struct ObjectFrame {
  // Both are 0 if the pickle is in the frame.
  int64_t table_bytes = 0;
  int64_t pickle_bytes = 0;
  std::array<char, 496> pickle{};
};

// Below this size, copying a buffer into the pickle costs less than a call for the buffer.
constexpr size_t kLeastBufferBytes = size_t{64} << 10;

struct PickleFunctions {
  PyObject* dumps = nullptr;
  PyObject* loads = nullptr;
  PyObject* keywords = nullptr;  // Of the call of dumps.
};

const PickleFunctions& pickle_functions() {
  static constinit PickleFunctions found;
  if (found.dumps == nullptr) {
    const nb::module_ pickle = nb::module_::import_("pickle");
    found = {immortal(pickle.attr("dumps")).ptr(), immortal(pickle.attr("loads")).ptr(),
             immortal(nb::make_tuple(steal_or_raise(PyUnicode_InternFromString("buffer_callback"))))
                 .ptr()};
  }
  return found;
}

// pickle's buffer_callback. True has the buffer copied into the pickle.
PyObject* keep_if_large(PyObject* buffers, PyObject* buffer) {
  const nb::object bytes = nb::steal(PyObject_CallMethod(buffer, "raw", nullptr));
  if (!bytes) return nullptr;
  if (nb::len(bytes) < kLeastBufferBytes) Py_RETURN_TRUE;
  if (PyList_Append(buffers, bytes.ptr()) != 0) return nullptr;
  Py_RETURN_FALSE;
}

nb::tuple pack_object(nb::handle object) {
  static PyMethodDef definition{"keep_if_large", keep_if_large, METH_O, nullptr};
  nb::list parts;
  const nb::object callback = steal_or_raise(PyCFunction_New(&definition, parts.ptr()));
  const nb::int_ protocol(5);
  const std::array arguments{object.ptr(), protocol.ptr(), callback.ptr()};
  const PickleFunctions& functions = pickle_functions();
  const nb::bytes pickle(steal_or_raise(
      PyObject_Vectorcall(functions.dumps, arguments.data(), 2, functions.keywords)));
  ObjectFrame frame;
  if (parts.empty() && pickle.size() <= frame.pickle.size()) {
    std::copy_n(pickle.c_str(), pickle.size(), frame.pickle.begin());
  } else {
    std::vector<int64_t> sizes;
    for (const nb::handle buffer : parts) sizes.push_back(static_cast<int64_t>(nb::len(buffer)));
    frame.table_bytes = std::ssize(sizes) * int64_t{sizeof(int64_t)};
    frame.pickle_bytes = static_cast<int64_t>(pickle.size());
    parts.insert(0, pickle);
    parts.insert(0, nb::bytes(sizes.data(), sizes.size() * sizeof(int64_t)));
  }
  return nb::make_tuple(nb::bytes(&frame, sizeof frame), parts);
}

nb::object unpack_frames(nb::handle bytes) {
  const Buffer buffer = Buffer::get(bytes, PyBUF_SIMPLE);
  const std::span frames(static_cast<const ObjectFrame*>(buffer->buf),
                         buffer.bytes() / sizeof(ObjectFrame));
  if (std::ranges::any_of(frames, &ObjectFrame::pickle_bytes)) return nb::none();
  nb::list objects;
  // pickle.loads ignores the padding after a pickle.
  for (const ObjectFrame& frame : frames)
    objects.append(call_or_park(pickle_functions().loads,
                                nb::bytes(frame.pickle.data(), frame.pickle.size())));
  return objects;
}

}  // namespace

nb::object empty_bytes(size_t size) {
  nb::object bytes =
      steal_or_raise(PyByteArray_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(size)));
  // Asks for huge pages, as NumPy does: most of the time to fill new memory goes to page faults.
  constexpr uintptr_t kHugePage = 2 << 20;
  if (size >= 2 * kHugePage) {
    char* const data = PyByteArray_AS_STRING(bytes.ptr());
    const size_t lead = -reinterpret_cast<uintptr_t>(data) % kHugePage;
    madvise(data + lead, size - lead, MADV_HUGEPAGE);
  }
  return bytes;
}

void bind_objects(nb::module_& module) {
  module.attr("FRAME_BYTES") = sizeof(ObjectFrame);
  module.def("pack_object", pack_object, any("object"));
  module.def("unpack_frames", unpack_frames, "frames"_a);
  module.def("empty_bytes", empty_bytes, "size"_a);
}

}  // namespace hccl4py
