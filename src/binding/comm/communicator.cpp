#include "comm/communicator.h"

#include <cmath>
#include <tuple>

#include "flat/flat.h"
#include "queue/leaving.h"

namespace hccl4py {

Communicator::Communicator(uint32_t members, nb::handle root_info, nb::handle table,
                           uint32_t own_rank, int32_t own_device, const InitOptions& options,
                           nb::handle config) {
  std::tie(size, rank, device, timeout) = std::tie(members, own_rank, own_device, options.timeout);
  ConfigImage image(config);
  if (timeout) image.allow_waits_of(*timeout);
  enter_device();
  const ContextScope scope(context);
  handle_object = table.is_none() ? flat::init_from_root_info(size, root_info, rank, image, options)
                                  : flat::init_from_table(table, rank, image, options);
  read_membership();
}

Communicator::Communicator(nb::handle given, Timeout limit, bool owns) {
  timeout = limit;
  owns_handle = owns;
  const Library& table = library();
  open_chip_trace();
  HcclComm comm = to_comm(given, "");
  if (comm == nullptr) throw Failure{HCCL_E_PTR, "", "handle is null"};
  call(table.HcclGetRankSize, comm, &size);
  call(table.HcclGetRankId, comm, &rank);
  // HCCL cannot say which device a communicator is on.
  if (Hccl4pyMember self{}; table.Hccl4pyCommGetMember(comm, rank, &self) == HCCL_SUCCESS) {
    device = self.device;
  } else {
    call(table.aclrtGetDevice, &device);
  }
  enter_device();
  handle_object = CommHandle::in(given) != nullptr ? nb::borrow(given) : nb::cast(CommHandle{comm});
  read_membership();
}

// Unfinished requests and callbacks keep a communicator alive, so the destructor has none to await.
Communicator::~Communicator() {
  const nb::error_scope pending_exception;
  RequestQueue* const own = &queue;
  if (!is_closed) leave({&own, 1}, /*is_clean=*/false, /*is_exit=*/false);
}

// A thread that has a device keeps it: torch_npu caches the device, and would miss a change.
void Communicator::enter_device() {
  const WithoutGil released;
  start_runtime();
  aclrtContext own = nullptr;
  int32_t current = -1;
  if (the_library.aclrtGetCurrentContext(&own) != ACL_SUCCESS ||
      the_library.aclrtGetDevice(&current) != ACL_SUCCESS || current != device) {
    recent_explanation();
    call(the_library.aclrtSetDevice, device);
  }
  const aclError code = the_library.aclrtGetCurrentContext(&context);
  if (own != nullptr) call(the_library.aclrtSetCurrentContext, own);
  check(the_library.aclrtGetCurrentContext, code);
  const ContextScope scope(context);
  queue.open();
}

void Communicator::read_membership() {
  thread_local int32_t made = 0;
  ordinal = ++made;
  handle = CommHandle::in(handle_object);
  if (the_library.is_engine()) register_known_elements();
  name = name_of(pointer()).value_or("");
  local_rank = static_cast<uint32_t>(device);  // On a chip, each rank has a device of its own.
  job_ranks = job_ranks_of(pointer());
  if (Hccl4pyMember self{};
      the_library.Hccl4pyCommGetMember(pointer(), rank, &self) == HCCL_SUCCESS)
    local_rank = self.localRank;
}

nb::object Communicator::shrink() {
  if ((is_closed || pointer() == nullptr) && !is_inherited())
    throw own_failure(HCCL_E_PTR, "the communicator is closed; shrink it before that");
  if (is_inherited() || OpenGroup::current() != nullptr) refuse_use();
  if (!backend().can_shrink) {
    throw own_failure(HCCL_E_NOT_SUPPORT,
                      "HCCL has no way to shrink a communicator, on a chip or in rehearsal; "
                      "restart the job from a checkpoint");
  }
  const RequestQueue::UseScope in_use(queue);
  queue.cancel(own_failure(HCCL_E_UNAVAIL, "the communicator has been shrunk; use the new one"));
  is_failure_known = true;
  // Closed first, so that no other thread shrinks it too. The scope keeps the handle alive.
  is_closed = true;
  const auto timeout_ms =
      static_cast<uint64_t>(std::ceil(std::min(timeout.value_or(0), 1e6) * 1000));
  const auto run = [comm = pointer(), timeout_ms] {
    HcclComm shrunk = nullptr;
    const auto& function = the_library.Hccl4pyCommShrink;
    check(function, function(comm, timeout_ms, &shrunk), comm);
    return std::vector{shrunk};
  };
  return nb::cast(CommHandle{run_init(run, {}).front()});
}

nb::object Communicator::split(const std::vector<uint32_t>& ranks, nb::handle config,
                               nb::handle exchange) {
  check_usable();
  const RequestQueue::UseScope in_use(queue);
  ConfigImage image(config);
  if (timeout) image.allow_waits_of(*timeout);
  struct Exchange {
    nb::handle function;
    size_t count;
    std::exception_ptr thrown{};  // An exception must not cross the C ABI.
  } state{exchange, ranks.size()};
  const auto run = [](void* argument, uint64_t own, uint64_t* all) {
    Exchange& given = *static_cast<Exchange*>(argument);
    try {
      const nb::object words = call_or_park(given.function, own);
      for (size_t i = 0; !words.is_none() && i < given.count; ++i)
        all[i] = nb::cast<uint64_t>(words[i]);
      return !words.is_none();
    } catch (const std::exception&) {
      given.thrown = std::current_exception();
      return false;
    }
  };
  HcclComm part = nullptr;
  call(the_library.Hccl4pyCommSplit, pointer(), ranks.data(), static_cast<uint32_t>(ranks.size()),
       image.get(), +run, &state, &part);
  if (state.thrown) std::rethrow_exception(state.thrown);
  return part == nullptr ? nb::none() : nb::cast(CommHandle{part});
}

void Communicator::start_monitor(nb::handle root_info, nb::handle table, double seconds) {
  engine_library();
  register_known_elements();
  Monitor::start(pointer(), device,
                 {root_info.is_none() ? nullptr : nb::cast<const HcclRootInfo*>(root_info),
                  table.is_none() ? "" : to_path(table), job_ranks, seconds});
}

void Communicator::close() {
  if (is_closed || is_inherited()) return;
  const RequestQueue::UseScope in_use(queue);
  try {
    queue.drain();
  } catch (const nb::python_error&) {
    is_closed = true;
    throw;
  }
  is_closed = true;
  if (const auto twin = failure ? nullptr : monitor()) {
    if (const std::optional<Failure> disagreement = twin->await_comparisons())
      note_failure(*disagreement);
  }
  if (!failure) return;
  queue.cancel(*failure);
  // Only a failure that nobody has been told of is raised here.
  if (!is_failure_known) refuse_use();
}

void Communicator::abort() {
  if (!is_closed && !is_inherited()) queue.abort();
}

}  // namespace hccl4py
