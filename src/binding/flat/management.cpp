// The rest of hccl_comm.h: groups, settings, a communicator's state, and registered memory.
#include <nanobind/stl/pair.h>

#include <valarray>

#include "abi/arguments.h"
#include "abi/group.h"
#include "flat/flat.h"

namespace hccl4py::flat {
namespace {

using Object = nb::handle;

// For a call whose first argument is a communicator.
template <class Prototype, class... Arguments>
nb::object call_on(const Function<Prototype>& function, Object comm, Arguments... arguments) {
  HcclComm pointer = to_comm(comm, function.name);
  {
    const WithoutGil released;
    check(function, function(pointer, arguments...), pointer);
  }
  return nb::borrow(hooks.success);
}

std::string to_name(Object name) {
  if (!nb::isinstance<nb::str>(name))
    raise(PyExc_TypeError, "name must be a str, not ", type_name_of(name));
  return to_path(name);
}

nb::object group_start() {
  call(library().HcclGroupStart);
  OpenGroup::enter();
  return nb::borrow(hooks.success);
}

// The engine polls this in the caller's thread, while the group's inits wait for their peers.
HcclResult interruption(void* thread) {
  const WithGil gil(static_cast<PyThreadState*>(thread));
  return PyErr_CheckSignals() != 0 ? HCCL_E_UNAVAIL : HCCL_SUCCESS;
}

nb::object group_end() {
  const auto& function = library().HcclGroupEnd;
  const std::unique_ptr<OpenGroup> kept = OpenGroup::leave();
  const HcclResult code = [&] {
    Hccl4pyInitOptions options{};
    options.verdict = interruption;
    options.argument = PyThreadState_Get();
    options.jobRank = -1;
    const WithoutGil released;
    the_library.Hccl4pySetInitOptions(&options);
    const HcclResult result = function();
    the_library.Hccl4pySetInitOptions(nullptr);
    return result;
  }();
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  check(function, code);
  // Atlas A2 and A3 drop the code of an init that fails in a group.
  if (kept && std::ranges::any_of(kept->handles, [](void* const* each) { return !*each; })) {
    Failure failure = recent_failure(HCCL_E_INTERNAL, function.name);
    failure.explanation =
        "an init of the group made no communicator, though HCCL returned success" +
        (failure.explanation.empty() ? "" : ": " + failure.explanation);
    throw Failure(failure);
  }
  return nb::borrow(hooks.success);
}

nb::object group_enqueue_op(Object comm, Object op_desc, Object stream, Object func) {
  return call_on(library().HcclGroupEnqueueOp, comm,
                 static_cast<const HcclOpDesc*>(to_address(op_desc, "op_desc")),
                 to_address(stream, "stream"), to_address(func, "func"));
}

bool group_status_get() {
  bool is_in_group = false;
  call(library().HcclGroupStatusGet, &is_in_group);
  return is_in_group;
}

nb::object set_config(Object config, Object value) {
  call(library().HcclSetConfig, static_cast<HcclConfig>(to_unsigned<uint32_t>(config, "config")),
       HcclConfigValue{to_int32(value, "value")});
  return nb::borrow(hooks.success);
}

int32_t get_config(Object config) {
  HcclConfigValue value{};  // For an unknown key, the call succeeds without writing.
  call(library().HcclGetConfig, static_cast<HcclConfig>(to_unsigned<uint32_t>(config, "config")),
       &value);
  return value.value;
}

nb::object config_get_info(Object comm, Object config_type) {
  const auto type = static_cast<HcclConfigType>(to_int32(config_type, "config_type"));
  if (type == HCCL_CONFIG_TYPE_HCCL_ALGO || type == HCCL_CONFIG_TYPE_UDI) {
    std::array<char, HCCL_COMM_ALGO_MAX_LENGTH + 1> text{};
    call_on(library().HcclConfigGetInfo, comm, type,
            type == HCCL_CONFIG_TYPE_UDI ? UDI_MAX_LENGTH : HCCL_COMM_ALGO_MAX_LENGTH, text.data());
    return decode(text.data());
  }
  int32_t number = 0;
  call_on(library().HcclConfigGetInfo, comm, type, uint32_t{sizeof number}, &number);
  return nb::int_(number);
}

nb::object comm_get_handle_with_name(Object name) {
  HcclComm comm = nullptr;
  call(library().HcclCommGetHandleWithName, to_name(name).c_str(), &comm);
  return nb::cast(CommHandle{comm});
}

uint32_t comm_get_status(Object name) {
  HcclCommStatus status = HCCL_COMM_STATUS_RESERVED;
  call(library().HcclCommGetStatus, to_name(name).c_str(), &status);
  return status;
}

HcclResult run_callback(HcclComm comm, HcclCommStatePhase phase, void* callback) {
  if (Py_IsInitialized() == 0) return HCCL_SUCCESS;
  const DaemonGil gil;
  const nb::handle callable(static_cast<PyObject*>(callback));
  try {
    callable(reinterpret_cast<uintptr_t>(comm), static_cast<int32_t>(phase));
  } catch (nb::python_error& error) {
    error.discard_as_unraisable(callable);
  }
  return HCCL_SUCCESS;
}

// The callback is never freed: HCCL cannot unregister it, and a replaced callback may still be
// running.
nb::object comm_reg_comm_state_callback(Object name, Object callback) {
  if (PyCallable_Check(callback.ptr()) == 0)
    raise(PyExc_TypeError, "callback must be callable, not ", type_name_of(callback));
  const std::string text = to_name(name);
  const auto& function = library().HcclCommRegCommStateCallback;
  void* const kept = immortal(nb::borrow(callback)).ptr();
  {
    const WithoutGil released;
    call(function, text.c_str(), run_callback, kept);
  }
  return nb::borrow(hooks.success);
}

nb::object comm_suspend(Object comm) { return call_on(library().HcclCommSuspend, comm); }

nb::object comm_resume(Object comm) { return call_on(library().HcclCommResume, comm); }

nb::object comm_working_dev_nic_set(Object comm, Object rank_list, Object backup_list) {
  std::vector<uint32_t> ranks;
  for (const Object rank : rank_list) ranks.push_back(to_rank(rank, "ranks"));
  const nb::list backups(backup_list);
  if (backups.size() != ranks.size())
    raise(PyExc_ValueError, "ranks has ", ranks.size(), " entries, but use_backup has ",
          backups.size());
  std::valarray<bool> use_backup(ranks.size() + 1);  // Even an empty list needs a pointer.
  for (size_t i = 0; i < ranks.size(); ++i) use_backup[i] = to_truth(backups[i], "use_backup");
  ranks.reserve(1);
  return call_on(library().HcclCommWorkingDevNicSet, comm, ranks.data(), &use_backup[0],
                 static_cast<uint32_t>(ranks.size()));
}

nb::object comm_set_memory_range(Object comm, Object base, Object size, Object alignment,
                                 Object flags) {
  return call_on(library().HcclCommSetMemoryRange, comm, to_address(base, "base"),
                 to_count(size, "size"), to_count(alignment, "alignment"),
                 to_count(flags, "flags"));
}

nb::object comm_unset_memory_range(Object comm, Object base) {
  return call_on(library().HcclCommUnsetMemoryRange, comm, to_address(base, "base"));
}

nb::object comm_activate_comm_memory(Object comm, Object address, Object size, Object offset,
                                     Object handle, Object flags) {
  return call_on(library().HcclCommActivateCommMemory, comm, to_address(address, "address"),
                 to_count(size, "size"), to_count(offset, "offset"), to_address(handle, "handle"),
                 to_count(flags, "flags"));
}

nb::object comm_deactivate_comm_memory(Object comm, Object address) {
  return call_on(library().HcclCommDeactivateCommMemory, comm, to_address(address, "address"));
}

uintptr_t comm_sym_win_register(Object comm, Object address, Object size, Object flag) {
  HcclCommSymWindow window = nullptr;
  call_on(library().HcclCommSymWinRegister, comm, to_address(address, "address"),
          to_count(size, "size"), &window, to_unsigned<uint32_t>(flag, "flag"));
  return reinterpret_cast<uintptr_t>(window);
}

nb::object comm_sym_win_deregister(Object window) {
  const auto& function = library().HcclCommSymWinDeregister;
  void* const pointer = to_address(window, "window");
  {
    const WithoutGil released;
    call(function, pointer);
  }
  return nb::borrow(hooks.success);
}

std::pair<uintptr_t, size_t> comm_sym_win_get(Object comm, Object address, Object size) {
  HcclCommSymWindow window = nullptr;
  size_t offset = 0;
  call_on(library().HcclCommSymWinGet, comm, to_address(address, "address"), to_count(size, "size"),
          &window, &offset);
  return {reinterpret_cast<uintptr_t>(window), offset};
}

template <auto Function>
void bind(nb::module_& module, const char* name, const char* parameters,
          const std::string& summary) {
  define<Function>(module, name, parameters, summary + "\n\nRaises HcclError.");
}

}  // namespace

void bind_management_calls(nb::module_& module) {
  bind<group_start>(
      module, "group_start", "",
      "Hold back this thread's flat calls until group_end (HcclGroupStart). Groups nest.");
  bind<group_end>(module, "group_end", "",
                  "Start the group's calls together, and wait for its inits (HcclGroupEnd).");
  bind<group_status_get>(module, "group_status_get", "",
                         "Return whether this thread is in a group (HcclGroupStatusGet).");
  bind<group_enqueue_op>(
      module, "group_enqueue_op", "hccl_comm, op_desc, stream, func",
      "For a library of operators: add a transfer to the open group (HcclGroupEnqueueOp).\n"
      "`op_desc` and `func` are addresses.");
  bind<set_config>(module, "set_config", "config, value",
                   "Change an HcclConfig setting of the whole process (HcclSetConfig).");
  bind<get_config>(module, "get_config", "config", "Return an HcclConfig setting (HcclGetConfig).");
  bind<config_get_info>(
      module, "config_get_info", "hccl_comm, config_type",
      "Return a communicator's setting of an HcclConfigType (HcclConfigGetInfo).\n"
      "The algorithm and the UDI are a str, and any other an int.");
  bind<comm_get_handle_with_name>(
      module, "comm_get_handle_with_name", "name",
      "Return the HcclComm of that name on this thread's device (HcclCommGetHandleWithName).");
  bind<comm_get_status>(module, "comm_get_status", "name",
                        "Return the HcclCommStatus of a named communicator (HcclCommGetStatus).");
  bind<comm_reg_comm_state_callback>(
      module, "comm_reg_comm_state_callback", "name, callback",
      "Have callback(address, phase) called around every destroy and resume "
      "(HcclCommRegCommStateCallback).\nIt replaces an earlier one of the same name, and is kept "
      "for good. Of the chips, only Ascend 950 calls it.");
  bind<comm_suspend>(module, "comm_suspend", "hccl_comm",
                     "Suspend a communicator (HcclCommSuspend).");
  bind<comm_resume>(module, "comm_resume", "hccl_comm",
                    "Resume a suspended communicator (HcclCommResume).");
  bind<comm_working_dev_nic_set>(
      module, "comm_working_dev_nic_set", "hccl_comm, ranks, use_backup",
      "Switch ranks to or from their backup network interface (HcclCommWorkingDevNicSet).");
  bind<comm_set_memory_range>(module, "comm_set_memory_range",
                              "hccl_comm, base, size, alignment, flags",
                              "Declare virtual memory for zero-copy use (HcclCommSetMemoryRange).");
  bind<comm_unset_memory_range>(module, "comm_unset_memory_range", "hccl_comm, base",
                                "Withdraw such a range (HcclCommUnsetMemoryRange).");
  bind<comm_activate_comm_memory>(
      module, "comm_activate_comm_memory", "hccl_comm, address, size, offset, handle, flags",
      "Activate physical memory in such a range (HcclCommActivateCommMemory).");
  bind<comm_deactivate_comm_memory>(module, "comm_deactivate_comm_memory", "hccl_comm, address",
                                    "Deactivate it (HcclCommDeactivateCommMemory).");
  bind<comm_sym_win_register>(
      module, "comm_sym_win_register", "hccl_comm, address, size, flag",
      "Register symmetric memory, and return its window (HcclCommSymWinRegister).");
  bind<comm_sym_win_deregister>(module, "comm_sym_win_deregister", "window",
                                "Withdraw a window (HcclCommSymWinDeregister).");
  bind<comm_sym_win_get>(
      module, "comm_sym_win_get", "hccl_comm, address, size",
      "Return the window and the offset of symmetric memory (HcclCommSymWinGet).");
}

}  // namespace hccl4py::flat
