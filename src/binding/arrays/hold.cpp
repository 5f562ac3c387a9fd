#include "arrays/hold.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>
#include <vector>

#include "arrays/tensor.h"

namespace hccl4py {
namespace {

constinit Name device("device"), is_shared("is_shared"), swap_data_ptr("_swap_data_ptr_"),
    cdata("_cdata"), base("_base"), use_count("_use_count");

// Null in a release whose storages cannot be swapped.
struct TorchCalls {
  PyObject* make_unowned_storage = nullptr;
  PyObject* storage_use_count = nullptr;
};

const TorchCalls& torch_calls(nb::handle storage) {
  static constinit std::optional<TorchCalls> calls;
  if (calls) return *calls;
  if (!has_attribute(storage, "_swap_data_ptr_")) return calls.emplace();
  const nb::object internals = nb::module_::import_("torch._C");
  return calls.emplace(
      TorchCalls{immortal(internals.attr("_construct_storage_from_data_pointer")).ptr(),
                 immortal(internals.attr("_storage_Use_Count")).ptr()});
}

}  // namespace

// A reference to a torch storage does not keep its memory: resize_ and share_memory_ replace it.
// So the ownership moves into a second storage, for as long as any call uses the first. That one
// still points at the memory, cannot be resized, and frees nothing when it is replaced.
class MemoryHold::Storage {
 public:
  static std::shared_ptr<Storage> of(const Array& array) {
    nb::object storage = array.keeper;
    nb::object root = array.object.attr(*base);
    if (root.is_none()) root = array.object;
    if (const auto found = held().find(storage.ptr()); found != held().end()) {
      auto shared = found->second.lock();
      shared->add_root(std::move(root));
      return shared;
    }
    auto made = std::make_shared<Storage>(std::move(storage));
    if (torch_calls(made->storage_).make_unowned_storage == nullptr) return made;
    // Swapped, it would no longer count as shared. Nothing but a resize replaces it.
    if (made->storage_.attr(*is_shared)().is(Py_True)) {
      if (made->storage_.attr("resizable")().is(Py_True)) made->forbid_resizing();
      return made;
    }
    nb::object owner = nb::handle(torch_calls(made->storage_).make_unowned_storage)(
        reinterpret_cast<uintptr_t>(made->address_), made->storage_.attr(*device),
        size_of_storage(made->storage_));
    // Allocating may have run the collector, and so another thread.
    if (held().contains(made->storage_.ptr()) ||
        address_of_storage(made->storage_) != made->address_)
      return of(array);
    made->swap_memory(owner);
    made->owner_ = std::move(owner);
    held().emplace(made->storage_.ptr(), made);
    made->add_root(std::move(root));
    return made;
  }

  explicit Storage(nb::object storage)
      : storage_(std::move(storage)), address_(address_of_storage(storage_)) {}
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;

  ~Storage() {
    if (!owner_) return;
    held().erase(storage_.ptr());
    const nb::error_scope pending_exception;
    try {
      if (address_of_storage(storage_) != address_) return;
      const Counts now = count();
      const bool may_have_numpy_view = now.tensors > least_.tensors && now.aliases > least_.aliases;
      swap_memory(owner_);
      if (may_have_numpy_view) forbid_resizing();
    } catch (nb::python_error& error) {
      error.discard_as_unraisable(storage_);
    }
  }

  bool owns_memory() const { return owner_.is_valid(); }
  // How far torch has moved the tensors' memory since it was first held.
  ptrdiff_t shift() const { return owner_ ? address_of_storage(storage_) - address_ : 0; }

 private:
  // By the storage's Python object, of which there is only one.
  static std::unordered_map<PyObject*, std::weak_ptr<Storage>>& held() {
    static auto& storages = *new std::unordered_map<PyObject*, std::weak_ptr<Storage>>;
    return storages;
  }

  // Tensor.numpy() forbids resizing for good, and swapping back would undo that. Its only other
  // trace is a new alias: one more tensor on this storage, and no view of those in our calls.
  struct Counts {
    int64_t tensors;
    int64_t aliases;  // Each view also refers to its root. So may autograd, which shifts this.
  };
  Counts count() const {
    const auto tensors = nb::cast<int64_t>(
        nb::handle(torch_calls(storage_).storage_use_count)(storage_.attr(*cdata)));
    Counts counts{tensors, tensors};
    for (const nb::object& root : roots_)
      counts.aliases -= nb::cast<int64_t>(root.attr(*use_count)());
    return counts;
  }

  void add_root(nb::object root) {
    if (std::ranges::any_of(roots_, [&](const nb::object& known) { return known.is(root); }))
      return;
    // With many, the count would cost more than the calls; the last ones then pass for aliases.
    constexpr size_t kMostRoots = 64;
    if (roots_.size() == kMostRoots) return static_cast<void>(++least_.aliases);
    roots_.push_back(std::move(root));
    const Counts now = count();
    least_ = {std::min(least_.tensors, now.tensors), std::min(least_.aliases, now.aliases)};
  }

  void swap_memory(nb::handle other) const {
    const nb::object swap = storage_.attr(*swap_data_ptr);
    swap(other);
  }

  void forbid_resizing() const {
    if (PyDict_GetItemString(PyImport_GetModuleDict(), "numpy") == nullptr) return;
    const nb::object torch = nb::module_::import_("torch");
    torch.attr("empty")(0, "dtype"_a = torch.attr("uint8"), "device"_a = "cpu")
        .attr("set_")(storage_)
        .attr("numpy")();
  }

  nb::object storage_;
  std::byte* address_;
  nb::object owner_;  // Null if the storage keeps its memory by itself.
  std::vector<nb::object> roots_;
  Counts least_{INT64_MAX, INT64_MAX};
};

MemoryHold::MemoryHold(Array& array, bool is_written) {
  if (array.kind == Array::Kind::kNumpy) {
    // NumPy will not resize an array that has a weak reference, even with refcheck=False.
    weak_reference_ = nb::weakref(array.numpy_owner());
  } else if (is_torch_tensor(array) && !array.device && array.count != 0) {
    // An NPU's allocator must see its own blocks, and reuses them only in stream order.
    storage_ = Storage::of(array);
    require_storage(array);
    shift_ = storage_->shift();
    if (is_written && shift_ == 0) written_ = {array.data, array.bytes()};
  }
}

bool MemoryHold::keeps_address() const {
  return storage_ && storage_->owns_memory() && shift_ == 0;
}

void MemoryHold::deliver() const {
  if (written_.empty()) return;
  if (const ptrdiff_t shift = storage_->shift())
    std::memcpy(written_.data() + shift, written_.data(), written_.size());
}

}  // namespace hccl4py
