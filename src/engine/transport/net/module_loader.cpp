#include "transport/net/module_loader.h"

#include <dlfcn.h>

#include <array>
#include <csignal>
#include <filesystem>

#include "support/environment.h"
#include "support/error.h"

namespace hccl4py::engine {
namespace {

// Merely loading UCX installs handlers for SIGSEGV, SIGHUP and others, and an alternate stack.
class KeptSignalHandlers {
 public:
  KeptSignalHandlers() {
    for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], nullptr, &actions_[i]);
    sigaltstack(nullptr, &stack_);
  }
  KeptSignalHandlers(const KeptSignalHandlers&) = delete;
  KeptSignalHandlers& operator=(const KeptSignalHandlers&) = delete;
  ~KeptSignalHandlers() {
    for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &actions_[i], nullptr);
    sigaltstack(&stack_, nullptr);
  }

 private:
  static constexpr std::array kSignals{SIGILL, SIGSEGV, SIGBUS, SIGFPE, SIGHUP};
  std::array<struct sigaction, kSignals.size()> actions_{};
  stack_t stack_{};
};

OpenWire load_module() {
  Dl_info engine{};
  dladdr(reinterpret_cast<void*>(&load_module), &engine);
  const auto path =
      std::filesystem::path(engine.dli_fname).replace_filename("libhccl4py_network.so");
  const KeptSignalHandlers kept;
  void* const module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  void* const entry = module != nullptr ? dlsym(module, "Hccl4pyOpenWire") : nullptr;
  if (entry == nullptr) {
    fail(HCCL_E_NOT_SUPPORT,
         "this job spans machines, which needs the network module, and that did not load (",
         dlerror(),
         "). Install UCX 1.13 or later and OpenSSL (Debian: libucx-dev and libssl-dev), then "
         "reinstall hccl4py from source");
  }
  return reinterpret_cast<OpenWire>(entry);
}

}  // namespace

std::string ucx_choices() {
  std::string text;
  for (const char* name : {"UCX_NET_DEVICES", "UCX_TLS"}) {
    if (const auto value = environment_text(name))
      text += concat(text.empty() ? ", with " : " and ", name, "=", printable(*value));
  }
  return text;
}

std::unique_ptr<Wire> open_wire(const Wire::Options& options, Wire::Listener& listener) {
  static const OpenWire open = load_module();
  try {
    return std::unique_ptr<Wire>(open(options, listener));
  } catch (const std::runtime_error& error) {
    fail(HCCL_E_NETWORK, "the network did not start on interface ", options.interface,
         ucx_choices(), ": ", error.what());
  }
}

}  // namespace hccl4py::engine
