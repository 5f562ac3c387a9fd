#include "queue/comm_state.h"

namespace hccl4py {

Failure CommState::own_failure(uint32_t result, std::string explanation) const {
  Failure own{result, "", std::move(explanation), std::nullopt, rank};
  own.communicator = name;
  own.job_ranks = job_ranks;
  return own;
}

void CommState::refuse_use() const {
  if (is_inherited()) {
    throw own_failure(HCCL_E_UNAVAIL,
                      "the communicator belongs to the parent process and cannot be used after "
                      "fork; make a new one");
  }
  if (!is_closed && !failure && OpenGroup::current() != nullptr) {
    throw own_failure(
        HCCL_E_NOT_SUPPORT,
        "a Communicator's methods cannot be called between group_start and group_end; "
        "use the flat API there, or batch_send_recv");
  }
  is_failure_known = true;
  if (failure) throw Failure(*failure);
  throw own_failure(HCCL_E_PTR, "the communicator is closed");
}

void CommState::note_failure(const Failure& cause) {
  if (failure) return;
  failure = refine(cause, pointer());
  failure->rank = rank;
  failure->communicator = name;
  failure->job_ranks = job_ranks;
}

}  // namespace hccl4py
