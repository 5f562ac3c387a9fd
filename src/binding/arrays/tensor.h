// torch's tensors. Nothing here imports torch.
#pragma once

#include "arrays/array.h"
#include "arrays/dlpack.h"

namespace hccl4py {

// torch's C interface; null if its release has none.
const dlpack::ExchangeApi* torch_exchange_api();

inline constinit ForeignType tensor_type("torch", "Tensor");

std::byte* address_of_storage(nb::handle storage);
size_t size_of_storage(nb::handle storage);

// A Tensor or a Parameter, and no other subclass.
bool is_plain_tensor(nb::handle object);
// False for a stand-in that only has a tensor's attributes.
inline bool is_torch_tensor(const Array& array) {
  return array.kind == Array::Kind::kTensor && tensor_type.includes(array.object);
}

void describe_plain_tensor(Array& array);
void describe_any_tensor(Array& array);

// Raises if `object` is a tensor whose gradient the call would lose.
void check_no_gradient(nb::handle object, const char* name);

// torch may move or free a CPU tensor's memory whenever Python code runs. This refreshes the
// array's address, and says whether the tensor still fits its storage. It runs no Python code.
bool follow_storage(Array& array);
inline void require_storage(Array& array) {
  if (!follow_storage(array))
    raise(PyExc_ValueError, array.name, " was resized by another thread during the call");
}

// Tells autograd that the tensors are written, as an in-place operator would.
void bump_versions(const nb::list& tensors);

}  // namespace hccl4py
