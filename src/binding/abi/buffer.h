#pragma once

#include <memory>
#include <string_view>

#include "python.h"

namespace hccl4py {

// A view through the buffer protocol. While it lives, the object can be neither freed nor resized.
// It is on the heap because a Py_buffer may point into itself.
class Buffer {
 public:
  Buffer() = default;

  static Buffer get(nb::handle object, int flags) {
    auto view = std::make_unique<Py_buffer>();
    if (PyObject_GetBuffer(object.ptr(), view.get(), flags) != 0) throw nb::python_error();
    Buffer buffer;
    buffer.view_.reset(view.release());
    return buffer;
  }

  static Buffer try_get(nb::handle object, int flags) {
    try {
      return get(object, flags);
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_BufferError) && !error.matches(PyExc_ValueError)) throw;
      return {};
    }
  }

  explicit operator bool() const { return view_ != nullptr; }
  const Py_buffer* operator->() const { return view_.get(); }
  size_t bytes() const { return static_cast<size_t>(view_->len); }
  bool is_c_contiguous() const { return PyBuffer_IsContiguous(view_.get(), 'C') != 0; }

  // Without a prefix that says "native byte order".
  std::string_view format() const {
    const std::string_view text = view_->format != nullptr ? view_->format : "B";
    return text.starts_with('@') || text.starts_with('=') || text.starts_with('<') ? text.substr(1)
                                                                                   : text;
  }

 private:
  struct Releaser {
    void operator()(Py_buffer* view) const {
      PyBuffer_Release(view);
      delete view;
    }
  };
  std::unique_ptr<Py_buffer, Releaser> view_;
};

}  // namespace hccl4py
