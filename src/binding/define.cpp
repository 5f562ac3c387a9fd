#include "define.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "abi/failure.h"
#include "hooks.h"

namespace hccl4py {
namespace {

void raise_failure(const Failure& failure) {
  const nb::object error = hooks.make_error(
      failure.result, failure.function, decode(failure.explanation), failure.acl_code, failure.rank,
      failure.communicator ? decode(*failure.communicator) : nb::none(), failure.peers,
      failure.peer_pids, failure.job_ranks);
  PyErr_SetObject(error.type().ptr(), error.ptr());
}

nb::object literal(const std::string& text) {
  if (text == "None") return nb::none();
  if (text == "False") return nb::borrow(Py_False);
  if (text == "()") return nb::tuple();
  if (text.starts_with('\''))
    return steal_or_raise(PyUnicode_InternFromString(text.substr(1, text.size() - 2).c_str()));
  return nb::int_(std::stoi(text));
}

}  // namespace

ParameterList::ParameterList(std::string name, const std::string& parameters)
    : name_(std::move(name)) {
  bool is_keyword_only = false;
  std::istringstream list(parameters);
  for (std::string item; std::getline(list >> std::ws, item, ',');) {
    if (item == "*") {
      is_keyword_only = true;
      continue;
    }
    const size_t equals = item.find('=');
    names_.push_back(PyUnicode_InternFromString(item.substr(0, equals).c_str()));
    defaults_.push_back(
        equals == std::string::npos ? nullptr : immortal(literal(item.substr(equals + 1))).ptr());
    if (!is_keyword_only) ++most_positional_;
    if (defaults_.back() == nullptr) ++required_;
  }
}

size_t ParameterList::index_of(PyObject* keyword) const {
  auto found = std::ranges::find(names_, keyword);
  if (found == names_.end())
    found = std::ranges::find_if(
        names_, [&](PyObject* name) { return PyUnicode_Compare(name, keyword) == 0; });
  if (found != names_.end()) return static_cast<size_t>(found - names_.begin());
  std::string known;
  for (PyObject* name : names_)
    if (!text_of(name).starts_with('_')) known += (known.empty() ? "" : ", ") + text_of(name);
  raise(PyExc_TypeError, name_, "() has no argument ", text_of(nb::repr(keyword)), "; it takes ",
        known.empty() ? "none" : known);
}

void ParameterList::refuse_extra(size_t positional) const {
  const std::string advice = most_positional_ < size()
                                 ? "; give " + text_of(names_[most_positional_]) + " by name, as " +
                                       text_of(names_[most_positional_]) + "=..."
                                 : "";
  raise(PyExc_TypeError, name_, "() takes ", most_positional_,
        most_positional_ == 1 ? " argument" : " arguments", " by position, but got ", positional,
        advice);
}

void ParameterList::match_slowly(PyObject* const* given, size_t positional, PyObject* keywords,
                                 std::span<PyObject*> values) const {
  if (positional > most_positional_) refuse_extra(positional);
  for (size_t i = 0; i < values.size(); ++i) values[i] = i < positional ? given[i] : defaults_[i];
  for (Py_ssize_t i = 0; keywords != nullptr && i < PyTuple_GET_SIZE(keywords); ++i) {
    const size_t index = index_of(PyTuple_GET_ITEM(keywords, i));
    if (index < positional)
      raise(PyExc_TypeError, name_, "() got ", text_of(names_[index]),
            " both by position and by name");
    values[index] = given[positional + static_cast<size_t>(i)];
  }
  for (size_t i = positional; i < required_; ++i) {
    if (values[i] == nullptr)
      raise(PyExc_TypeError, name_, "() needs the argument ", text_of(names_[i]));
  }
}

std::vector<nb::handle> match(const ParameterList& parameter_list, const nb::args& positional,
                              const nb::kwargs& keywords) {
  std::vector<PyObject*> given;
  for (const nb::handle value : positional) given.push_back(value.ptr());
  for (const auto [name, value] : keywords) given.push_back(value.ptr());
  std::vector<PyObject*> values(parameter_list.size());
  parameter_list.match(given.data(), positional.size(), nb::tuple(keywords).ptr(), values);
  return {values.begin(), values.end()};
}

void raise_in_python(const std::exception_ptr& thrown) noexcept {
  try {
    std::optional<Failure> failure;
    try {
      std::rethrow_exception(thrown);
    } catch (const Failure& caught) {
      failure = caught;
    }
    raise_failure(*failure);
  } catch (nb::python_error& error) {  // Also from a signal handler, while the failure is built.
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
}

void install(nb::handle scope, const char* name, const std::string& parameters,
             const std::string& doc, PyCFunction entry) {
  const bool is_method = PyType_Check(scope.ptr());
  const std::string self = is_method ? "$self" : "$module";
  // CPython reads the signature from the head of the docstring. The docstring and the definition
  // must last as long as the process.
  const auto* const text =
      new std::string(name + ("(" + self + ", /") + (parameters.empty() ? "" : ", ") +
                      parameters.substr(0, parameters.find(", _")) + ")\n--\n\n" + doc);
  auto* const definition =
      new PyMethodDef{name, entry, METH_FASTCALL | METH_KEYWORDS, text->c_str()};
  scope.attr(name) = steal_or_raise(
      is_method ? PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(scope.ptr()), definition)
                : PyCFunction_NewEx(definition, scope.ptr(), scope.attr("__name__").ptr()));
}

}  // namespace hccl4py
