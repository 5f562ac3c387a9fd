#include "arrays/tensor.h"

#include <nanobind/stl/vector.h>

#include "hooks.h"

namespace hccl4py {
namespace {

constinit ForeignType parameter_type("torch.nn", "Parameter");
constinit Name data_ptr("data_ptr"), nbytes("nbytes"), current_level("_current_level"),
    current_patcher("CURRENT_PATCHER");

// Looked up once, since a lookup costs as much as the call.
struct TorchInterface {
  const dlpack::ExchangeApi* api = nullptr;
  PyObject* is_neg = nullptr;
  PyObject* untyped_storage = nullptr;
  PyObject* requires_grad = nullptr;  // The descriptor.
  PyObject* is_grad_enabled = nullptr;
  PyObject* is_tracing = nullptr;
  PyObject* forward_ad = nullptr;  // This and the next are modules.
  PyObject* fx_tracing = nullptr;
};

TorchInterface find_torch_interface() {
  const nb::handle type = reinterpret_cast<PyObject*>(tensor_type.known());
  const auto attribute = [](nb::handle owner, const char* name) {
    return immortal(owner.attr(name)).ptr();
  };
  TorchInterface found{nullptr,
                       attribute(type, "is_neg"),
                       attribute(type, "untyped_storage"),
                       attribute(type, "requires_grad"),
                       attribute(nb::module_::import_("torch"), "is_grad_enabled"),
                       attribute(nb::module_::import_("torch._C"), "_is_tracing"),
                       immortal(nb::module_::import_("torch.autograd.forward_ad")).ptr(),
                       immortal(nb::module_::import_("torch.fx._symbolic_trace")).ptr()};
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") != 0) {
    const auto* const api = static_cast<dlpack::ExchangeApi*>(
        PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (api->major == 1 && api->view != nullptr) found.api = api;
  }
  return found;
}

const TorchInterface& torch() {
  static constinit TorchInterface found;
  if (found.is_neg == nullptr) found = find_torch_interface();
  return found;
}

nb::object call_on(PyObject* method, nb::handle tensor) {
  PyObject* const object = tensor.ptr();
  return steal_or_raise(PyObject_Vectorcall(method, &object, 1, nullptr));
}

bool loses_gradient(nb::handle tensor) {
  PyObject* const descriptor = torch().requires_grad;
  return steal_or_raise(Py_TYPE(descriptor)->tp_descr_get(descriptor, tensor.ptr(), nullptr))
             .is(Py_True) &&
         nb::handle(torch().is_grad_enabled)().is(Py_True);
}

// Whether a tracer or forward-mode differentiation may be following the tensors.
bool may_be_transformed() {
  return nb::cast<int>(nb::handle(torch().forward_ad).attr(*current_level)) >= 0 ||
         !nb::getattr(torch().fx_tracing, *current_patcher, Py_True).is_none() ||
         nb::handle(torch().is_tracing)().is(Py_True);
}

// Through torch's C interface, which serves plain tensors on the CPU.
bool view(nb::handle object, dlpack::Tensor& tensor) {
  if (torch().api != nullptr && torch().api->view(object.ptr(), &tensor) == 0)
    return tensor.device_type == dlpack::kCpu && tensor.data != nullptr;
  PyErr_Clear();
  return false;
}

// A storage can be freed, or shrunk, under its tensors.
bool fits_storage(const Array& array) {
  const size_t extent = array.layout ? static_cast<size_t>(array.layout->end()) : array.bytes();
  return array.storage_offset + extent <= size_of_storage(array.keeper);
}

}  // namespace

const dlpack::ExchangeApi* torch_exchange_api() {
  return tensor_type.find() != nullptr ? torch().api : nullptr;
}

std::byte* address_of_storage(nb::handle storage) {
  return reinterpret_cast<std::byte*>(nb::cast<uintptr_t>(storage.attr(*data_ptr)()));
}

size_t size_of_storage(nb::handle storage) { return nb::cast<size_t>(storage.attr(*nbytes)()); }

bool is_plain_tensor(nb::handle object) {
  const PyTypeObject* const type = Py_TYPE(object.ptr());
  return tensor_type.find() != nullptr &&
         (type == tensor_type.known() || type == parameter_type.find());
}

// Reads the tensor's attributes in Python, which also raises the errors for unsuitable tensors.
[[gnu::noinline]] void describe_any_tensor(Array& array) {
  const nb::object found = hooks.describe_tensor(array.object, array.name);
  array.data = reinterpret_cast<std::byte*>(nb::cast<uintptr_t>(found[0]));
  array.element = &Element::named(text_of(found[1]), nb::cast<size_t>(found[2]));
  set_shape(array, nb::cast<std::vector<int64_t>>(found[3]),
            nb::cast<std::vector<int64_t>>(found[4]).data(), array.element->bytes);
  if (!found[5].is_none()) array.device = nb::cast<int32_t>(found[5]);
  array.kind = Array::Kind::kTensor;
  array.keeper = found[6].is_none() ? nb::object() : nb::object(found[6]);
  array.storage_offset = nb::cast<size_t>(found[7]);
}

[[gnu::noinline]] void describe_plain_tensor(Array& array) {
  dlpack::Tensor tensor{};
  if (!view(array.object, tensor)) return describe_any_tensor(array);
  read_dlpack(array, tensor);
  array.kind = Array::Kind::kTensor;
  array.keeper = call_on(torch().untyped_storage, array.object);
  const std::byte* const base = address_of_storage(array.keeper);
  array.storage_offset =
      reinterpret_cast<uintptr_t>(array.data) - reinterpret_cast<uintptr_t>(base);
  if (base == nullptr || !fits_storage(array) || array.element->kind == Element::kComplex ||
      call_on(torch().is_neg, array.object).is(Py_True) || loses_gradient(array.object) ||
      may_be_transformed())
    describe_any_tensor(array);
}

void check_no_gradient(nb::handle object, const char* name) {
  if (!object.is_none() && tensor_type.includes(object) && loses_gradient(object))
    hooks.describe_tensor(object, name);
}

bool follow_storage(Array& array) {
  if (array.kind != Array::Kind::kTensor || array.device || !array.keeper || array.count == 0)
    return true;
  array.data = address_of_storage(array.keeper) + array.storage_offset;
  return fits_storage(array);
}

void bump_versions(const nb::list& tensors) {
  static constinit PyObject* bump = nullptr;
  if (tensors.empty()) return;
  if (bump == nullptr) bump = immortal(hooks.find_version_bump()).ptr();
  const nb::handle function = bump;
  function(tensors);
}

}  // namespace hccl4py
