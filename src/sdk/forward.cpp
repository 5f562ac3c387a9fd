#include "forward.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>

namespace hccl4py {

namespace {

void* engine() {
  static void* const handle = [] {
    Dl_info self{};
    dladdr(reinterpret_cast<void*>(&engine_symbol), &self);
    std::error_code unresolved;
    const auto library_directory =
        std::filesystem::canonical(self.dli_fname, unresolved).parent_path();
    return dlopen((library_directory / "../../libhccl4py_engine.so").c_str(),
                  RTLD_NOW | RTLD_LOCAL);
  }();
  return handle;
}

// This library's path may be relative, so it is resolved before the program can change directory.
[[gnu::constructor]] void load_engine() {
  if (engine() != nullptr)
    reinterpret_cast<void (*)(bool)>(engine_symbol("Hccl4pyPrintRefusals"))(true);
}

}  // namespace

void* engine_symbol(const char* name) {
  void* const symbol = engine() != nullptr ? dlsym(engine(), name) : nullptr;
  if (symbol == nullptr) {
    std::fprintf(stderr,
                 "hccl4py: the SDK cannot reach %s in its engine, and works only inside the "
                 "installed package\n",
                 name);
    std::abort();
  }
  return symbol;
}

}  // namespace hccl4py
