// Public functions and methods, as plain CPython ones.
//
// nanobind's own functions answer a misplaced argument with a dump of their C++ signature, and lose
// `self` when torch.compile breaks its graph at a call to them. Here every parameter is an object
// that we convert ourselves.
#pragma once

#include <array>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "python.h"

namespace hccl4py {

class ParameterList {
 public:
  // `parameters` is as in Python, such as "x, out=None, *, root=0". Trailing parameters that begin
  // with an underscore are left out of the signature and of the list in errors.
  ParameterList(std::string name, const std::string& parameters);

  size_t size() const { return names_.size(); }

  // Fills `values` from a vectorcall, or raises TypeError in one sentence.
  void match(PyObject* const* given, size_t positional, PyObject* keywords,
             std::span<PyObject*> values) const {
    if (keywords != nullptr || positional > most_positional_ || positional < required_) [[unlikely]]
      return match_slowly(given, positional, keywords, values);
    for (size_t i = 0; i < values.size(); ++i) values[i] = i < positional ? given[i] : defaults_[i];
  }

 private:
  void match_slowly(PyObject* const* given, size_t positional, PyObject* keywords,
                    std::span<PyObject*> values) const;
  size_t index_of(PyObject* keyword) const;
  [[noreturn]] void refuse_extra(size_t positional) const;

  std::string name_;
  std::vector<PyObject*> names_;     // Interned, and immortal.
  std::vector<PyObject*> defaults_;  // Null where there is none.
  size_t most_positional_ = 0;
  size_t required_ = 0;
};

// Sets Python's error.
void raise_in_python(const std::exception_ptr& thrown) noexcept;
void install(nb::handle scope, const char* name, const std::string& parameters,
             const std::string& doc, PyCFunction entry);

template <auto Function>
struct Entry;

template <class Result, class... Parameters, Result (*Function)(Parameters...)>
struct Entry<Function> {
  // A method's first parameter is a reference to its object.
  using First = std::tuple_element_t<0, std::tuple<Parameters..., nb::handle>>;
  static constexpr bool kIsMethod = std::is_reference_v<First>;
  static constexpr size_t kCount = sizeof...(Parameters) - (kIsMethod ? 1 : 0);
  static inline const ParameterList* parameter_list = nullptr;

  template <class... Objects>
  static Result invoke([[maybe_unused]] PyObject* self, Objects... values) {
    if constexpr (kIsMethod) {
      if (!nb::inst_ready(self))
        raise(PyExc_TypeError, "this ", type_name_of(self), " was never initialised");
      return Function(*nb::inst_ptr<std::remove_reference_t<First>>(self), values...);
    } else {
      return Function(values...);
    }
  }

  static PyObject* call(PyObject* self, PyObject* const* given, Py_ssize_t positional,
                        PyObject* keywords) noexcept {
    std::exception_ptr thrown;
    try {
      std::array<PyObject*, kCount> values;
      parameter_list->match(given, static_cast<size_t>(positional), keywords, values);
      const auto run = [self](auto... each) { return invoke(self, nb::handle(each)...); };
      if constexpr (std::is_void_v<Result>) {
        std::apply(run, values);
        Py_RETURN_NONE;
      } else {
        return nb::cast(std::apply(run, values)).release().ptr();
      }
    } catch (const std::exception&) {
      thrown = std::current_exception();
    }
    raise_in_python(thrown);  // Outside the catch block; see call_or_park.
    return nullptr;
  }
};

// Defines a function if `scope` is a module, and a method if `scope` is a class.
template <auto Function>
void define(nb::handle scope, const char* name, const std::string& parameters,
            const std::string& doc) {
  using Own = Entry<Function>;
  Own::parameter_list = new ParameterList(name, parameters);
  if (Own::parameter_list->size() != Own::kCount)
    raise(PyExc_SystemError, name, " has the wrong parameters");
  install(scope, name, parameters, doc,
          reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(Own::call)));
}

// ParameterList::match for a constructor, which nanobind calls with a tuple and a dictionary.
std::vector<nb::handle> match(const ParameterList& parameter_list, const nb::args& positional,
                              const nb::kwargs& keywords);

}  // namespace hccl4py
