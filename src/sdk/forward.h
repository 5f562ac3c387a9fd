// The SDK's libraries define every call, so that programs link as they do against CANN, and pass
// each call on to the one engine, so that the libraries share the engine's state.
#pragma once

#include <cstddef>
#include <tuple>

namespace hccl4py {

// Ends the process if the engine is missing: the package is broken, and no code could say so.
void* engine_symbol(const char* name);

template <class Function>
struct Shape;

template <class R, class... Parameters>
struct Shape<R(Parameters...)> {
  using Result = R;
  template <size_t Index>
  using Parameter = std::tuple_element_t<Index, std::tuple<Parameters...>>;
};

}  // namespace hccl4py

#define PARAMETER(name, index) hccl4py::Shape<decltype(name)>::Parameter<index> argument##index
#define ARGUMENT(name, index) argument##index

#define LIST_0(item, name)
#define LIST_1(item, name) item(name, 0)
#define LIST_2(item, name) LIST_1(item, name), item(name, 1)
#define LIST_3(item, name) LIST_2(item, name), item(name, 2)
#define LIST_4(item, name) LIST_3(item, name), item(name, 3)
#define LIST_5(item, name) LIST_4(item, name), item(name, 4)
#define LIST_6(item, name) LIST_5(item, name), item(name, 5)
#define LIST_7(item, name) LIST_6(item, name), item(name, 6)
#define LIST_8(item, name) LIST_7(item, name), item(name, 7)
#define LIST_9(item, name) LIST_8(item, name), item(name, 8)
#define LIST_10(item, name) LIST_9(item, name), item(name, 9)

// The engine's own function of that name.
#define IN_ENGINE(name)                                                                            \
  [] {                                                                                             \
    static const auto target = reinterpret_cast<decltype(&(name))>(hccl4py::engine_symbol(#name)); \
    return target;                                                                                 \
  }()

// The types come from the public declaration, so a wrong arity does not compile.
#define FORWARD(name, arity)                                                   \
  hccl4py::Shape<decltype(name)>::Result name(LIST_##arity(PARAMETER, name)) { \
    return IN_ENGINE(name)(LIST_##arity(ARGUMENT, name));                      \
  }
