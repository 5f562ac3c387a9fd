#include "arrays/hold.h"

#include <cstring>
#include <unordered_map>

#include "arrays/tensor.h"
#include "hooks.h"

namespace hccl4py {
namespace {

constinit Name device_name("device"), is_shared("is_shared"), resizable("resizable"),
    swap_data_ptr("_swap_data_ptr_"), cdata("_cdata"), base_name("_base"),
    storage_name("untyped_storage");

nb::handle torch_internal(const char* name) {
  return immortal(nb::module_::import_("torch._C").attr(name));
}

bool is_cpu_tensor(const Array& array) {
  // An NPU's allocator must see its own blocks, and reuses them only in stream order.
  return is_torch_tensor(array) && !array.device && array.count != 0;
}

size_t count_tensors(nb::handle storage) {
  static constinit PyObject* use_count = nullptr;
  if (use_count == nullptr) use_count = torch_internal("_storage_Use_Count").ptr();
  return nb::cast<size_t>(nb::handle(use_count)(storage.attr(*cdata))) - 1;  // Less `storage`.
}

}  // namespace

// A reference to a torch storage does not keep its memory: resize_ and share_memory_ replace the
// memory. So the ownership moves into a second storage, for as long as any call uses the original.
// The original still points at the memory, cannot be resized, and frees nothing when its memory is
// replaced.
//
// Tensor.numpy() forbids resizing for good, and moving the ownership back would undo that. The only
// other trace of numpy() is one more tensor on the storage. So the storage becomes resizable again
// only if each of its tensors is accounted for: it was given to a call, or it is an ordinary view.
// A storage that has other tensors from the start is left alone, and its call is staged.
class MemoryHold::Storage {
 public:
  static std::shared_ptr<Storage> of(const Array& array) {
    std::weak_ptr<Storage>& entry = held()[array.keeper.ptr()];
    std::shared_ptr<Storage> storage = entry.lock();
    if (!storage) entry = storage = std::make_shared<Storage>(array.keeper);
    storage->add_tensor(array.object);
    storage->add_tensor(array.object.attr(*base_name));
    return storage;
  }

  explicit Storage(nb::object storage)
      : storage_(std::move(storage)), address_(address_of_storage(storage_)) {}
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;

  ~Storage() {
    held().erase(storage_.ptr());
    const nb::error_scope pending_exception;
    try {
      if (!owner_ || shift() != 0) return;
      storage_.attr (*swap_data_ptr)(owner_);
      const size_t unknown = count_unknown();
      if (unknown > tolerated_ && is_resizable() &&
          !hooks.are_views(storage_, unknown, known_).is(Py_True))
        forbid_resizing();
    } catch (nb::python_error& error) {
      error.discard_as_unraisable(storage_);
    }
  }

  bool secure(HeldFor call) {
    if (call != HeldFor::kBlockingCall) tolerated_ = 0;
    if (owner_) return true;
    // After a swap, a shared storage would no longer count as shared. Only a resize replaces its
    // memory, so forbidding resizes is enough.
    if (storage_.attr(*is_shared)().is(Py_True)) {
      if (is_resizable()) forbid_resizing();
      return true;
    }
    if (!has_attribute(storage_, "_swap_data_ptr_")) return false;  // An older torch.
    const size_t unknown = count_unknown();
    if (call == HeldFor::kQueuedCall && unknown != 0 && is_resizable()) return false;
    static constinit PyObject* make_unowned = nullptr;
    if (make_unowned == nullptr)
      make_unowned = torch_internal("_construct_storage_from_data_pointer").ptr();
    nb::object owner =
        nb::handle(make_unowned)(reinterpret_cast<uintptr_t>(address_), storage_.attr(*device_name),
                                 size_of_storage(storage_));
    // Allocating may have run the garbage collector, and so let another thread run.
    if (owner_ || shift() != 0) return owns_memory();
    storage_.attr (*swap_data_ptr)(owner);
    owner_ = std::move(owner);
    if (call == HeldFor::kBlockingCall) tolerated_ = unknown;
    return true;
  }

  bool owns_memory() const { return owner_.is_valid(); }
  // How far torch has moved the tensors' memory since it was first held.
  ptrdiff_t shift() const { return address_of_storage(storage_) - address_; }

 private:
  // Keyed by the storage's Python object, which is unique to the storage.
  static std::unordered_map<PyObject*, std::weak_ptr<Storage>>& held() {
    static auto& storages = *new std::unordered_map<PyObject*, std::weak_ptr<Storage>>;
    return storages;
  }

  bool is_resizable() const { return storage_.attr(*resizable)().is(Py_True); }

  // Calls that overlap may hold a storage without end, so only the first tensors are kept.
  void add_tensor(nb::handle tensor) {
    constexpr size_t kMostKnown = 64;
    if (tensor.is_none() || known_.size() == kMostKnown) return;
    for (const nb::handle each : known_) {
      if (each.is(tensor)) return;
    }
    known_.append(tensor);
  }

  size_t count_unknown() const {
    size_t known = 0;
    for (const nb::handle tensor : known_)
      known += tensor.attr(*storage_name)().is(storage_) ? 1 : 0;
    return count_tensors(storage_) - known;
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
  nb::list known_;    // The calls' tensors, and their bases.
  // How many unknown tensors there were at the start of a blocking call, whose caller can add none.
  size_t tolerated_ = 0;
};

MemoryHold::MemoryHold(const Array& array) {
  // NumPy will not resize an array that has a weak reference, even with refcheck=False.
  if (array.kind == Array::Kind::kNumpy) weak_reference_ = nb::weakref(array.numpy_owner());
  if (is_cpu_tensor(array)) storage_ = Storage::of(array);
}

bool MemoryHold::secure(Array& array, HeldFor call, bool is_written_in_place) {
  if (!storage_) return true;
  const bool is_secure = storage_->secure(call);
  require_storage(array);
  const ptrdiff_t shift = storage_->shift();
  if (shift != 0) former_region_ = {array.region().begin - shift, array.region().end - shift};
  array.is_held = storage_->owns_memory() && shift == 0;
  if (is_written_in_place && array.is_held) written_ = {array.data, array.bytes()};
  return is_secure;
}

void MemoryHold::deliver() const {
  if (written_.empty()) return;
  if (const ptrdiff_t shift = storage_->shift())
    std::memcpy(written_.data() + shift, written_.data(), written_.size());
}

bool has_alias(const Array& array) {
  return is_cpu_tensor(array) &&
         count_tensors(array.keeper) > (array.object.attr(*base_name).is_none() ? 1U : 2U);
}

}  // namespace hccl4py
