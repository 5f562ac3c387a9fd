#include <cstring>

#include "abi/arguments.h"
#include "abi/buffer.h"
#include "abi/group.h"
#include "abi/monitor.h"
#include "flat/flat.h"

namespace hccl4py::flat {
namespace {

using Object = nb::handle;
using Comms = std::vector<HcclComm>;

HcclRootInfo to_root_info(Object object, const char* name) {
  if (nb::isinstance<HcclRootInfo>(object)) return nb::cast<HcclRootInfo>(object);
  if (PyObject_CheckBuffer(object.ptr()) == 0)
    raise(PyExc_TypeError, name, " must be an HcclRootInfo or bytes, not ", type_name_of(object));
  const Buffer buffer = Buffer::get(object, PyBUF_C_CONTIGUOUS);
  if (buffer.bytes() != sizeof(HcclRootInfo)) {
    raise(PyExc_ValueError, name, " has ", buffer.bytes(), " bytes, but a root info has ",
          sizeof(HcclRootInfo), ", zeros included");
  }
  HcclRootInfo info;
  std::memcpy(&info, buffer->buf, sizeof info);
  return info;
}

nb::bytes bytes_of(const HcclRootInfo& info) {
  return nb::bytes(info.internal, sizeof info.internal);
}

nb::object wrap(HcclComm comm) { return nb::cast(CommHandle{comm}); }

// Calls the plain init if no option is set, and else the one that takes a config.
template <class Plain, class Configured, class... Arguments>
void init_with(const Plain& plain, const Configured& configured, ConfigImage& config,
               HcclComm* comm, Arguments... arguments) {
  if (config.is_default() && plain.exists()) {
    call(plain, arguments..., comm);
  } else {
    call(configured, arguments..., config.get(), comm);
  }
}

// Each of these inits owns the memory that its C call's arguments point to.
struct RootInfoInit {
  uint32_t size;
  HcclRootInfo info;
  uint32_t rank;
  ConfigImage config;

  void operator()(HcclComm* comm) {
    init_with(the_library.HcclCommInitRootInfo, the_library.HcclCommInitRootInfoConfig, config,
              comm, size, &info, rank);
  }
};

struct ScalableInit {
  uint32_t size;
  std::vector<HcclRootInfo> infos;
  uint32_t rank;
  uint32_t extra_roots;
  ConfigImage config;

  void operator()(HcclComm* comm) {
    call(the_library.HcclCommInitRootInfoScalable, size, static_cast<uint32_t>(infos.size()),
         infos.data(), rank, extra_roots, config.get(), comm);
  }
};

struct TableInit {
  std::string path;
  uint32_t rank;
  ConfigImage config;

  void operator()(HcclComm* comm) {
    init_with(the_library.HcclCommInitClusterInfo, the_library.HcclCommInitClusterInfoConfig,
              config, comm, path.c_str(), rank);
  }
};

template <class Init>
nb::object init_now(Init init, const InitOptions& options) {
  const auto run = [init = std::move(init)]() mutable {
    Comms comms(1);
    init(comms.data());
    return comms;
  };
  return wrap(run_init(run, options).front());
}

// In a group the call returns at once, and the handle is filled when the group ends.
template <class Init>
nb::object init_now_or_in_group(Init init) {
  OpenGroup* const group = OpenGroup::current();
  if (group == nullptr) return init_now(std::move(init), {});
  nb::object handle = group->keep(wrap(nullptr));
  HcclComm* const result = &CommHandle::in(handle)->pointer;
  group->keep(std::move(init))(result);
  group->handles.push_back(result);
  return handle;
}

nb::object create_sub_comm_config(Object comm, Object rank_ids, Object id, Object rank,
                                  Object config) {
  const auto& function = library().HcclCreateSubCommConfig;
  std::vector<uint32_t> ranks;
  if (!rank_ids.is_none()) {
    for (const Object member : rank_ids) ranks.push_back(to_rank(member, "rank_ids"));
    ranks.reserve(1);  // An empty list must not become a null pointer.
  }
  const uint64_t sub_comm_id = to_count(id, "sub_comm_id");
  const uint32_t sub_rank = to_rank(rank, "sub_comm_rank_id");
  ConfigImage image(config);
  HcclComm parent = to_comm(comm, function.name);
  HcclComm created = nullptr;
  {
    const WithoutGil released;
    call(function, &parent, static_cast<uint32_t>(ranks.size()), ranks.data(), sub_comm_id,
         sub_rank, image.get(), &created);
  }
  return created != nullptr ? wrap(created) : nb::none();
}

nb::list init_all(Object device_ids) {
  std::vector<int32_t> devices;
  for (const Object device : device_ids) devices.push_back(to_int32(device, "devices"));
  const auto init = [devices]() mutable {
    start_runtime();
    Comms comms(devices.size());
    call(the_library.HcclCommInitAll, static_cast<uint32_t>(devices.size()), devices.data(),
         comms.data());
    return comms;
  };
  nb::list created;
  for (HcclComm comm : run_init(init, {})) created.append(wrap(comm));
  return created;
}

template <class Value>
Value ask(const Function<HcclResult(HcclComm, Value*)>& function, Object comm) {
  HcclComm pointer = to_comm(comm, function.name);
  Value value{};  // Ascend 950's HcclGetCommAsyncError returns without writing.
  const WithoutGil released;
  call(function, pointer, &value);
  return value;
}

nb::object get_comm_name(Object comm) {
  std::array<char, COMM_NAME_MAX_LENGTH + 1> name{};
  const auto& function = library().HcclGetCommName;
  call(function, to_comm(comm, function.name), name.data());
  return decode(name.data());
}

nb::object get_error_string(Object result) {
  const auto code = static_cast<HcclResult>(to_unsigned<uint32_t>(result, "result"));
  require(library().HcclGetErrorString);
  const char* const text = the_library.HcclGetErrorString(code);
  return decode(text != nullptr ? text : "");
}

nb::object init_rank_config(Object size, Object root_info, Object rank, Object config) {
  return init_now_or_in_group(RootInfoInit{to_rank(size, "nranks"),
                                           to_root_info(root_info, "root_info"),
                                           to_rank(rank, "rank"), ConfigImage(config)});
}

nb::object init_rank(Object size, Object root_info, Object rank) {
  return init_rank_config(size, root_info, rank, nb::none());
}

HcclRootInfo root_info_from(const Function<HcclResult(HcclRootInfo*)>& function) {
  HcclRootInfo info{};
  const WithoutGil released;
  follow_device();
  call(function, &info);
  return info;
}

HcclRootInfo get_root_info_scalable() { return root_info_from(library().HcclGetRootInfoScalable); }

nb::object init_rank_scalable(Object size, Object root_infos, Object rank, Object config,
                              Object extra_roots) {
  std::vector<HcclRootInfo> infos;
  for (const Object info : root_infos) infos.push_back(to_root_info(info, "each of root_infos"));
  return init_now(ScalableInit{to_rank(size, "nranks"), std::move(infos), to_rank(rank, "rank"),
                               to_rank(extra_roots, "n_ext_root"), ConfigImage(config)},
                  {});
}

nb::object init_cluster_config(Object path, Object rank, Object config) {
  return init_now_or_in_group(TableInit{to_path(path), to_rank(rank, "rank"), ConfigImage(config)});
}

nb::object init_cluster(Object path, Object rank) {
  return init_cluster_config(path, rank, nb::none());
}

nb::object destroy(Object comm) {
  destroy_comm(comm);
  return nb::borrow(hooks.success);
}

uint32_t get_rank_size(Object comm) { return ask(library().HcclGetRankSize, comm); }

uint32_t get_rank_id(Object comm) { return ask(library().HcclGetRankId, comm); }

nb::object get_comm_async_error(Object comm) {
  const uint32_t code = ask(library().HcclGetCommAsyncError, comm);
  recent_explanation();
  return hooks.named_result(code);
}

uint32_t get_comm_config_capability() {
  require(library().HcclGetCommConfigCapability);
  return the_library.HcclGetCommConfigCapability();
}

void bind_handles(nb::module_& module) {
  nb::class_<HcclRootInfo>(
      module, "HcclRootInfo",
      "The 4108 bytes by which ranks find one another; zeros if no data is given.\n\n"
      "It converts to bytes, and pickles. Raises ValueError for data of another length.")
      .def(
          "__init__",
          [](HcclRootInfo* self, Object data) {
            *self = data.is_none() ? HcclRootInfo{} : to_root_info(data, "data");
          },
          any("data") = nb::none())
      .def("__bytes__", bytes_of)
      .def("__reduce__",
           [](const HcclRootInfo& self) {
             return nb::make_tuple(nb::type<HcclRootInfo>(), nb::make_tuple(bytes_of(self)));
           })
      .def(
          "__eq__",
          [](const HcclRootInfo& self, const HcclRootInfo& other) {
            return bytes_of(self).equal(bytes_of(other));
          },
          nb::is_operator())
      .def("__hash__", [](const HcclRootInfo& self) { return nb::hash(bytes_of(self)); })
      .def("__repr__", [](const HcclRootInfo& /*self*/) { return "<HcclRootInfo of 4108 bytes>"; });

  const auto address = [](const CommHandle& self) {
    Monitor::stop(self.pointer,
                  "the program has taken the handle's pointer, for calls that hccl4py cannot see");
    return reinterpret_cast<uintptr_t>(self.pointer);
  };
  CommHandle::type =
      nb::class_<CommHandle>(
          module, "HcclComm", nb::is_final(),
          "A communicator's handle. It owns nothing: call destroy_comm, which clears it.")
          .def_prop_ro("value", address, "The pointer as an int; 0 once destroyed.")
          .def_prop_ro("_as_parameter_",
                       [address](const CommHandle& self) {
                         return nb::module_::import_("ctypes").attr("c_void_p")(address(self));
                       })
          .def("__index__", address)
          .def("__bool__", [](const CommHandle& self) { return self.pointer != nullptr; })
          .def("__repr__", [](const CommHandle& self) {
            return nb::str("<HcclComm {:#x}>").format(reinterpret_cast<uintptr_t>(self.pointer));
          });
}

}  // namespace

HcclRootInfo get_root_info() { return root_info_from(library().HcclGetRootInfo); }

nb::object init_from_root_info(uint32_t size, Object root_info, uint32_t rank, ConfigImage config,
                               const InitOptions& options) {
  return init_now(RootInfoInit{size, to_root_info(root_info, "root_info"), rank, config}, options);
}

nb::object init_from_table(Object cluster_info, uint32_t rank, ConfigImage config,
                           const InitOptions& options) {
  return init_now(TableInit{to_path(cluster_info), rank, config}, options);
}

void destroy_comm(Object comm) {
  const auto& function = library().HcclCommDestroy;
  HcclComm pointer = to_comm(comm, function.name);
  // The handle is cleared first, so that two threads cannot both destroy the communicator.
  CommHandle* const handle = CommHandle::in(comm);
  if (handle != nullptr) handle->pointer = nullptr;
  try {
    const WithoutGil released;
    follow_device();
    const auto twin = Monitor::take(pointer);  // The twin ends after the communicator.
    call(function, pointer);
  } catch (const Failure&) {
    if (handle != nullptr) handle->pointer = pointer;
    throw;
  }
}

void bind_communicator_calls(nb::module_& module) {
  bind_handles(module);
  define<get_root_info>(
      module, "get_root_info", "",
      "Return a new HcclRootInfo, to be sent to every rank (HcclGetRootInfo).\n\n"
      "It serves one communicator, and this process must live until the ranks have "
      "met.\nRaises HcclError.");
  define<init_rank_config>(module, "init_rank_config", "nranks, root_info, rank, config=None",
                           "Wait for all `nranks` ranks, and return this one's HcclComm "
                           "(HcclCommInitRootInfoConfig).\n\n"
                           "`root_info` is an HcclRootInfo or its 4108 bytes. Raises HcclError.");
  define<get_root_info_scalable>(
      module, "get_root_info_scalable", "",
      "Return one root's HcclRootInfo for init_rank_scalable (HcclGetRootInfoScalable).\n\n"
      "Raises HcclError.");
  define<init_rank_scalable>(
      module, "init_rank_scalable", "nranks, root_infos, rank, config=None, n_ext_root=0",
      "init_rank_config with several roots, for a very large job "
      "(HcclCommInitRootInfoScalable).\n\n"
      "Every rank passes the same list. `n_ext_root` is reserved. Raises HcclError.");
  define<init_cluster_config>(module, "init_cluster_config", "cluster_info, rank, config=None",
                              "Return an HcclComm from the rank table at the path `cluster_info` "
                              "(HcclCommInitClusterInfoConfig).\n\nRaises HcclError.");
  define<init_rank>(module, "init_rank", "nranks, root_info, rank",
                    "init_rank_config with no config (HcclCommInitRootInfo). Raises HcclError.");
  define<init_cluster>(
      module, "init_cluster", "cluster_info, rank",
      "init_cluster_config with no config (HcclCommInitClusterInfo). Raises HcclError.");
  define<create_sub_comm_config>(
      module, "create_sub_comm_config",
      "hccl_comm, rank_ids, sub_comm_id, sub_comm_rank_id, config=None",
      "Return an HcclComm for some of a communicator's ranks (HcclCreateSubCommConfig).\n\n"
      "`sub_comm_rank_id` is the caller's position in `rank_ids`. A rank that is no member "
      "need not\n"
      "call; with rank_ids=None and sub_comm_id=0xFFFFFFFF it gets None. Raises HcclError.");
  define<init_all>(module, "init_all", "devices",
                   "Return a list of HcclComm, one for each of `devices`, in this process "
                   "(HcclCommInitAll).\n\nRaises HcclError.");
  define<destroy>(module, "destroy_comm", "comm",
                  "Destroy a communicator, clear its handle and return HCCL_SUCCESS "
                  "(HcclCommDestroy).\n\nRaises HcclError, also on a second call.");
  define<get_rank_size>(module, "get_rank_size", "hccl_comm",
                        "Return the number of ranks (HcclGetRankSize). Raises HcclError.");
  define<get_rank_id>(module, "get_rank_id", "hccl_comm",
                      "Return the caller's rank (HcclGetRankId). Raises HcclError.");
  define<get_comm_name>(module, "get_comm_name", "hccl_comm",
                        "Return the communicator's name (HcclGetCommName). Raises HcclError.");
  define<get_comm_async_error>(
      module, "get_comm_async_error", "hccl_comm",
      "Return the code of the communicator's failure, or HCCL_SUCCESS "
      "(HcclGetCommAsyncError).\n\nRaises HcclError if the query itself fails.");
  define<get_error_string>(
      module, "get_error_string", "result",
      "Return the library's phrase for a code (HcclGetErrorString).\n\nRaises HcclError on "
      "a release without the call.");
  define<get_comm_config_capability>(
      module, "get_comm_config_capability", "",
      "Return how many config features the release has (HcclGetCommConfigCapability).\n\nRaises "
      "HcclError on a release without the call.");
}

}  // namespace hccl4py::flat
