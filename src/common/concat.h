// Joins whatever a stream can print. The stream is in one function, and not in each instantiation,
// since the many messages would otherwise take much of the time to compile.
#pragma once

#include <initializer_list>
#include <sstream>
#include <string>

namespace hccl4py {

class Printable {
 public:
  Printable(const char* text) : value_(text), print_(print_text) {}
  Printable(std::ios_base& (&manipulator)(std::ios_base&))
      : value_(reinterpret_cast<const void*>(&manipulator)), print_(manipulate) {}
  template <class T>
    requires(!std::is_array_v<T> && !std::is_function_v<T>)
  Printable(const T& value) : value_(static_cast<const void*>(&value)), print_(print_value<T>) {}

  [[gnu::noinline]] static std::string join(std::initializer_list<Printable> parts) {
    std::ostringstream text;
    text.imbue(std::locale::classic());
    for (const Printable& part : parts) part.print_(text, part.value_);
    return text.str();
  }

 private:
  static void print_text(std::ostream& to, const void* text) {
    to << static_cast<const char*>(text);
  }
  static void manipulate(std::ostream& to, const void* manipulator) {
    to << reinterpret_cast<std::ios_base& (*)(std::ios_base&)>(const_cast<void*>(manipulator));
  }
  template <class T>
  static void print_value(std::ostream& to, const void* value) {
    to << *static_cast<const T*>(value);
  }

  const void* value_;
  void (*print_)(std::ostream&, const void*);
};

template <class... Parts>
[[gnu::always_inline]] inline std::string concat(const Parts&... parts) {
  return Printable::join({parts...});
}

}  // namespace hccl4py
