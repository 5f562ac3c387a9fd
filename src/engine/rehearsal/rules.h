// The calls that a chip refuses, or gets wrong in silence. Each rule throws the chip's code, and
// does nothing outside rehearsal.
#pragma once

#include <acl/acl_rt.h>

#include <span>
#include <string>

#include "algorithms/call.h"
#include "chip/chip.h"

namespace hccl4py::engine {

struct Member;

}  // namespace hccl4py::engine

namespace hccl4py::engine::rehearsal {

// Making and destroying communicators.
// This rule also holds outside rehearsal: HCCL4PY_CHIP must not have come too late.
void check_settings();
void check_deterministic_mode(int32_t mode);
void check_table_path(Chip chip, const std::string& path);
void check_table_device(const std::string& path, Rank rank, uint32_t listed_device);
void check_devices_differ(std::span<const Member> roster);

// Operators.
void check_scatter_input(const void* send);
void check_type_across_servers(Operator kind, HcclDataType type, size_t servers);
void check_not_in_place(const Collective& call);
void check_displacements(std::span<const Block> blocks);
void check_grouped(Operator kind);
void check_exchanged_types(HcclDataType send_type, HcclDataType recv_type);
void check_batch(std::span<const Transfer> transfers, Rank size);
// On Atlas A2 and A3, HcclBarrier ignores HCCL_EXEC_TIMEOUT.
bool never_times_out(Operator kind);

// The runtime.
void check_stream_device(int32_t stream_device);
void check_queued_copy(const void* to, const void* from, aclrtMemcpyKind kind);

}  // namespace hccl4py::engine::rehearsal
