#include "abi/library.h"

#include <dlfcn.h>

#include <mutex>

#include "abi/failure.h"
#include "abi/group.h"
#include "abi/method.h"
#include "hooks.h"
#include "standard_streams.h"

namespace hccl4py {
namespace {

template <class Prototype>
bool resolve(Function<Prototype>& function, const std::vector<uintptr_t>& handles) {
  for (const uintptr_t handle : handles) {
    if (void* const symbol = dlsym(reinterpret_cast<void*>(handle), function.name)) {
      function.pointer = reinterpret_cast<Prototype*>(symbol);
      return true;
    }
  }
  return false;
}

Library resolve_all(const std::vector<uintptr_t>& handles, std::vector<std::string>& missing) {
  Library found;
#define HCCL4PY_NEED(name, arity) \
  if (!resolve(found.name, handles)) missing.emplace_back(#name);
#define HCCL4PY_WANT(name, arity) resolve(found.name, handles);
  HCCL4PY_HCCL_CALLS(HCCL4PY_NEED)
  HCCL4PY_ACL_CALLS(HCCL4PY_NEED)
  HCCL4PY_ENGINE_CALLS(HCCL4PY_WANT)
  HCCL4PY_OPTIONAL_ACL_CALLS(HCCL4PY_WANT)
#undef HCCL4PY_NEED
#undef HCCL4PY_WANT
  return found;
}

}  // namespace

void load_library() { hooks.load_backend(); }

const Library& engine_library() {
  if (!the_engine.is_engine()) {
    std::vector<std::string> missing;
    the_engine = resolve_all({nb::cast<uintptr_t>(hooks.open_engine())}, missing);
    Method::register_all();
  }
  return the_engine;
}

std::vector<std::string> attach_library(const std::vector<uintptr_t>& handles) {
  std::vector<std::string> missing;
  fill_standard_streams();  // Before init() opens its sockets.
  const Library found = resolve_all(handles, missing);
  the_library = found;
  if (found.is_engine()) {
    the_engine = found;
    found.Hccl4pyPrintRefusals(false);
    const char* const chip = found.Hccl4pyGetChip();
    if (chip == nullptr) throw Failure{HCCL_E_UNAVAIL, "", recent_explanation()};
    the_library.is_chip = *chip != '\0';
  }
  Method::register_all();
  is_loaded = true;
  return missing;
}

std::optional<uint32_t> config_capability() {
  const auto& query = library().HcclGetCommConfigCapability;
  return query.exists() ? std::optional(query()) : std::nullopt;
}

// HcclCommDestroy(nullptr) is the one call that renews the cache and does nothing else.
void follow_device() {
  thread_local aclrtContext followed = nullptr;
  aclrtContext current = nullptr;
  if (!the_library.is_chip) return;
  if (OpenGroup::is_open_here()) {
    followed = nullptr;  // The group's inits and destroys renew the cache too.
    return;
  }
  if (the_library.aclrtGetCurrentContext(&current) != ACL_SUCCESS ||
      (std::exchange(followed, current) != current &&
       the_library.HcclCommDestroy(nullptr) != HCCL_SUCCESS))
    recent_explanation();
}

void start_runtime() {
  static std::mutex mutex;
  static bool is_started = false;
  const std::lock_guard lock(mutex);
  if (is_started) return;
  const aclError code = the_library.aclInit(nullptr);
  if (code == ACL_ERROR_REPEAT_INITIALIZE) {
    recent_explanation();
  } else {
    check(the_library.aclInit, code);
  }
  is_started = true;
}

}  // namespace hccl4py
