// The launchers' environment variables. init() uses this table to find its rank, and the engine to
// tell apart jobs that share a rank table.
#pragma once

#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <cstdlib>

namespace hccl4py {

// A variable that a launcher lacks is "".
struct Launcher {
  const char* rank;
  std::array<const char*, 2> size;  // The first that is set counts.
  const char* local_rank = "";
  const char* local_size = "";
  std::array<const char*, 2> machines{"", ""};  // Their number. The first that is set counts.
  // Together they name the job, with the same values on all its machines.
  std::array<const char*, 2> job{"", ""};
  // What the launcher sets in place of MASTER_ADDR and MASTER_PORT.
  std::array<const char*, 2> master{"", ""};
  const char* needs = "";  // The row counts only if this is set too.
};

// init() uses the row whose variables were set last; of several that were set together, the first.
inline constexpr std::array<Launcher, 12> kLaunchers{{
    // hccl4py run, torchrun, and scripts. torchrun's count of restarts differs between machines.
    {.rank = "RANK",
     .size = {"WORLD_SIZE", ""},
     .local_rank = "LOCAL_RANK",
     .local_size = "LOCAL_WORLD_SIZE",
     .job = {"TORCHELASTIC_RUN_ID", "MASTER_PORT"}},
    // A rank table, which has the size in it.
    {.rank = "RANK_ID", .size = {"RANK_TABLE_FILE", ""}},
    // MindSpore's msrun.
    {.rank = "MS_NODE_ID",
     .size = {"MS_WORKER_NUM", ""},
     .job = {"MS_SCHED_PORT", ""},
     .master = {"MS_SCHED_HOST", "MS_SCHED_PORT"}},
    // paddle.distributed.launch.
    {.rank = "PADDLE_TRAINER_ID",
     .size = {"PADDLE_TRAINERS_NUM", ""},
     .local_rank = "PADDLE_LOCAL_RANK",
     .local_size = "PADDLE_LOCAL_SIZE",
     .job = {"PADDLE_MASTER", ""}},
    // horovodrun.
    {.rank = "HOROVOD_RANK",
     .size = {"HOROVOD_SIZE", ""},
     .local_rank = "HOROVOD_LOCAL_RANK",
     .local_size = "HOROVOD_LOCAL_SIZE",
     .job = {"HOROVOD_GLOO_RENDEZVOUS_PORT", ""}},
    // Open MPI.
    {.rank = "OMPI_COMM_WORLD_RANK",
     .size = {"OMPI_COMM_WORLD_SIZE", ""},
     .local_rank = "OMPI_COMM_WORLD_LOCAL_RANK",
     .local_size = "OMPI_COMM_WORLD_LOCAL_SIZE",
     .job = {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}},
    // MVAPICH.
    {.rank = "MV2_COMM_WORLD_RANK",
     .size = {"MV2_COMM_WORLD_SIZE", ""},
     .local_rank = "MV2_COMM_WORLD_LOCAL_RANK",
     .local_size = "MV2_COMM_WORLD_LOCAL_SIZE",
     .job = {"MPIRUN_ID", ""}},
    // Hydra, of MPICH and Intel MPI.
    {.rank = "PMI_RANK",
     .size = {"PMI_SIZE", ""},
     .local_rank = "MPI_LOCALRANKID",
     .local_size = "MPI_LOCALNRANKS",
     .needs = "MPI_LOCALNRANKS"},
    // HPE's PALS. Where it gives no size, users export one.
    {.rank = "PALS_RANKID",
     .size = {"PMI_SIZE", "WORLD_SIZE"},
     .local_rank = "PALS_LOCAL_RANKID",
     .local_size = "PALS_LOCAL_SIZE",
     .job = {"PALS_APID", ""}},
    // srun. A batch script has the other variables too.
    {.rank = "SLURM_PROCID",
     .size = {"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"},
     .local_rank = "SLURM_LOCALID",
     .machines = {"SLURM_STEP_NUM_NODES", "SLURM_NNODES"},
     .job = {"SLURM_JOB_ID", "SLURM_STEP_ID"},
     .needs = "SLURM_STEP_ID"},
    // Any other launcher that speaks PMI.
    {.rank = "PMI_RANK", .size = {"PMI_SIZE", ""}},
    // Ascend's scripts, with no rank table.
    {.rank = "RANK_ID", .size = {"RANK_SIZE", ""}, .local_rank = "DEVICE_ID"},
}};

// Hydra names no job, but a machine's ranks all have a socket to the same process. Returns its pid,
// or 0.
inline int32_t hydra_proxy() {
  const char* const descriptor = std::getenv("PMI_FD");
  ucred proxy{};
  socklen_t length = sizeof proxy;
  if (descriptor != nullptr) {
    getsockopt(static_cast<int>(std::strtol(descriptor, nullptr, 10)), SOL_SOCKET, SO_PEERCRED,
               &proxy, &length);
  }
  return proxy.pid;
}

}  // namespace hccl4py
