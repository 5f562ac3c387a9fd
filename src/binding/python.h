// Small tools for talking to the interpreter.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <string>

#include "concat.h"

namespace hccl4py {

namespace nb = nanobind;
using namespace nb::literals;

// During shutdown, Python ends a daemon thread that asks for the GIL by unwinding its stack, which
// would abort the process. Such a thread stops here instead, unless it is inside a catch block.
template <class Call>
auto park_at_shutdown(const Call& call) {
  try {
    return call();
  } catch (...) {
    for (;;) pause();
  }
}

inline void take_gil(PyThreadState* state) {
  park_at_shutdown([&] { PyEval_RestoreThread(state); });
}

class WithoutGil {
 public:
  explicit WithoutGil(bool releases = true) : state_(releases ? PyEval_SaveThread() : nullptr) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    if (state_ != nullptr) take_gil(state_);
  }

 private:
  PyThreadState* state_;
};

// For a library's callback in a thread of Python's, inside a WithoutGil.
class WithGil {
 public:
  explicit WithGil(PyThreadState* state) { take_gil(state); }
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() { PyEval_SaveThread(); }
};

// Takes the GIL in any thread, which then counts as a daemon. From Python 3.15, the interpreter's
// exit waits for every nb::gil_scoped_acquire, so a stuck callback would hang the process.
class DaemonGil {
 public:
  DaemonGil() = default;
  DaemonGil(const DaemonGil&) = delete;
  DaemonGil& operator=(const DaemonGil&) = delete;
  ~DaemonGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_ = park_at_shutdown(PyGILState_Ensure);
};

// For objects kept until the process ends.
inline nb::handle immortal(nb::object object) { return object.release(); }

inline nb::object steal_or_raise(PyObject* object) {
  if (object == nullptr) throw nb::python_error();
  return nb::steal(object);
}

// Calls Python code, during which the interpreter may be finalised.
template <class... Arguments>
nb::object call_or_park(nb::handle function, const Arguments&... arguments) {
  const nb::tuple tuple = nb::make_tuple(arguments...);
  return steal_or_raise(
      park_at_shutdown([&] { return PyObject_Call(function.ptr(), tuple.ptr(), nullptr); }));
}

// Unlike nb::hasattr, this lets through what a signal handler raises meanwhile.
inline bool has_attribute(nb::handle object, const char* name) {
  if (nb::steal(PyObject_GetAttrString(object.ptr(), name))) return true;
  if (PyErr_ExceptionMatches(PyExc_AttributeError) == 0) throw nb::python_error();
  PyErr_Clear();
  return false;
}

// An attribute's name, interned on first use.
class Name {
 public:
  constexpr explicit Name(const char* text) : text_(text) {}
  nb::handle operator*() {
    if (object_ == nullptr) object_ = PyUnicode_InternFromString(text_);
    return object_;
  }

 private:
  const char* text_;
  PyObject* object_ = nullptr;
};

// A class of a library that the program may have imported. This never imports one.
class ForeignType {
 public:
  constexpr ForeignType(const char* module, const char* name) : module_(module), name_(name) {}

  PyTypeObject* known() const { return type_; }
  bool includes(nb::handle object) {
    return find() != nullptr && PyObject_TypeCheck(object.ptr(), type_) != 0;
  }
  // Slower than includes(), but honours a class's __instancecheck__.
  bool has_instance(nb::handle object) {
    return find() != nullptr && nb::isinstance(object, reinterpret_cast<PyObject*>(type_));
  }
  PyTypeObject* find() {
    if (type_ != nullptr) return type_;
    const nb::handle module = PyDict_GetItemString(PyImport_GetModuleDict(), module_);
    if (module && has_attribute(module, name_))
      type_ = reinterpret_cast<PyTypeObject*>(immortal(module.attr(name_)).ptr());
    return type_;
  }

 private:
  const char* module_;
  const char* name_;
  PyTypeObject* type_ = nullptr;
};

// Whether any other thread could run Python code while this one has let go of the GIL.
inline bool has_other_threads() {
  PyThreadState* const self = PyThreadState_Get();
  return PyThreadState_Next(self) != nullptr ||
         PyInterpreterState_ThreadHead(PyThreadState_GetInterpreter(self)) != self;
}

// Any object's str, even one with a lone surrogate.
inline std::string text_of(nb::handle object) {
  const nb::object bytes =
      steal_or_raise(PyUnicode_AsEncodedString(nb::str(object).ptr(), "utf-8", "backslashreplace"));
  return PyBytes_AS_STRING(bytes.ptr());
}
inline std::string type_name_of(nb::handle object) {
  return text_of(object.type().attr("__name__"));
}

inline nb::object decode(std::string_view text) {
  return steal_or_raise(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
}

[[noreturn, gnu::cold, gnu::noinline]] inline void raise_joined(
    PyObject* type, std::initializer_list<Printable> parts) {
  PyErr_SetString(type, Printable::join(parts).c_str());
  throw nb::python_error();
}

template <class... Parts>
[[noreturn, gnu::always_inline]] inline void raise(PyObject* type, const Parts&... parts) {
  raise_joined(type, {parts...});
}

// A parameter that takes any object, None included, for our own conversion.
constexpr auto any(const char* name) { return nb::arg(name).none(); }

}  // namespace hccl4py
