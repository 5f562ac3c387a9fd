// The C ABI as one table of function pointers. It is the binding's only way to any library.
#pragma once

#include <hccl/hccl.h>
#include <hccl4py/host.h>

#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "calls.h"

namespace hccl4py {

template <class Prototype>
struct Function;

// A missing function is a stand-in that fails, so calling one needs no check beforehand.
template <class Result, class... Parameters>
struct Function<Result(Parameters...)> {
  static Result missing(Parameters... /*unused*/) {
    if constexpr (std::is_enum_v<Result> || std::is_same_v<Result, aclError>) {
      return static_cast<Result>(HCCL_E_NOT_SUPPORT);
    } else {
      return Result();
    }
  }

  Result operator()(Parameters... arguments) const { return pointer(arguments...); }
  bool exists() const { return pointer != missing; }

  const char* name;
  Result (*pointer)(Parameters...) = missing;
};

struct Library {
#define HCCL4PY_DECLARE(name, arity) Function<decltype(::name)> name{#name};
  HCCL4PY_HCCL_CALLS(HCCL4PY_DECLARE)
  HCCL4PY_ACL_CALLS(HCCL4PY_DECLARE)
  HCCL4PY_ENGINE_CALLS(HCCL4PY_DECLARE)
  HCCL4PY_OPTIONAL_ACL_CALLS(HCCL4PY_DECLARE)
#undef HCCL4PY_DECLARE

  // Whether this library is the host engine, by whatever name it was loaded.
  bool is_engine() const { return Hccl4pyGetChip.exists(); }
  // Also true of the engine in rehearsal. Above the flat API, the consequences are in backend/.
  bool is_chip = true;
};

// Filled once, with the GIL held, before is_loaded is set.
inline Library the_library;
inline bool is_loaded = false;

void load_library();

// Needs the GIL the first time, when it chooses the back end.
inline const Library& library() {
  if (!is_loaded) [[unlikely]]
    load_library();
  return the_library;
}

// The host engine, whichever back end is in use. Beside a chip, its functions are missing until
// engine_library() has filled the table, with the GIL held.
inline Library the_engine;
const Library& engine_library();

// The engine's function of the same name as `function`, which is a member of the_library.
template <class Prototype>
const Function<Prototype>& in_engine(const Function<Prototype>& function) {
  const auto offset =
      reinterpret_cast<const char*>(&function) - reinterpret_cast<const char*>(&the_library);
  return *reinterpret_cast<const Function<Prototype>*>(reinterpret_cast<const char*>(&the_engine) +
                                                       offset);
}

// Fills the table from dlopen handles, searched in order. Returns the names that are missing.
std::vector<std::string> attach_library(const std::vector<uintptr_t>& handles);

// None on a release that predates the call.
std::optional<uint32_t> config_capability();

// Renews HCCL's cache of this thread's device, which a change of context leaves stale.
void follow_device();

// Calls aclInit unless that has been done. Nothing here ever finalises.
void start_runtime();

}  // namespace hccl4py
