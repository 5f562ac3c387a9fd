// Setting UCX up for one interface and address.
#pragma once

#include <ucp/api/ucp.h>

#include <memory>

#include "transport/net/wire.h"

namespace hccl4py::engine {

// Throws std::runtime_error.
void check(ucs_status_t status, const char* call);

template <class T, void (*Release)(T*)>
struct Releaser {
  void operator()(T* object) const { Release(object); }
};
template <class T, void (*Release)(T*)>
using Owned = std::unique_ptr<T, Releaser<T, Release>>;

Owned<ucp_context, ucp_cleanup> make_context(const Wire::Options& options);

// While it lives, what this thread opens on the interface gets the address in `options`.
class ChosenAddress {
 public:
  explicit ChosenAddress(const Wire::Options& options);
  ChosenAddress(const ChosenAddress&) = delete;
  ChosenAddress& operator=(const ChosenAddress&) = delete;
  ~ChosenAddress();
};

}  // namespace hccl4py::engine
