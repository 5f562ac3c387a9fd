// Small tools for talking to the interpreter.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <sstream>
#include <string>

namespace hccl4py {

namespace nb = nanobind;
using namespace nb::literals;

// During shutdown, Python ends a daemon thread that asks for the GIL by unwinding its stack, which
// would abort the process. Such a thread stops here instead.
inline void take_gil(PyThreadState* state) {
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    for (;;) pause();
  }
}

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() { take_gil(state_); }

 private:
  PyThreadState* state_;
};

// Something from the Python half of the package, which holds what is cold.
inline nb::object package_attribute(const char* module, const char* name) {
  return nb::module_::import_((std::string("hccl4py.") + module).c_str()).attr(name);
}

// For objects kept until the process ends.
inline nb::handle immortal(nb::object object) { return object.release(); }

// An attribute of a module, fetched on first use. A static with a dynamic initialiser would
// deadlock: an import lets go of the GIL, and the next thread would hold it while it waits.
class Imported {
 public:
  constexpr Imported(const char* module, const char* name) : module_(module), name_(name) {}

  nb::handle operator*() {
    if (object_ == nullptr) object_ = immortal(nb::module_::import_(module_).attr(name_)).ptr();
    return object_;
  }

 private:
  const char* module_;
  const char* name_;
  PyObject* object_ = nullptr;
};

inline nb::object steal_or_raise(PyObject* object) {
  if (object == nullptr) throw nb::python_error();
  return nb::steal(object);
}

inline std::string text_of(nb::handle object) { return nb::str(object).c_str(); }
inline std::string type_name_of(nb::handle object) {
  return text_of(object.type().attr("__name__"));
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void raise(PyObject* type, const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  PyErr_SetString(type, text.str().c_str());
  throw nb::python_error();
}

// A parameter that takes any object, None included, for our own conversion.
constexpr auto any(const char* name) { return nb::arg(name).none(); }

}  // namespace hccl4py
