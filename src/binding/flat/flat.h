// The flat API: one function per C call.
#pragma once

#include "abi/config.h"
#include "abi/waiting.h"
#include "define.h"
#include "hooks.h"

namespace hccl4py::flat {

void bind_operators(nb::module_& module);
void bind_communicator_calls(nb::module_& module);
void bind_management_calls(nb::module_& module);
void bind_acl(nb::module_& module);
void bind_engine_calls(nb::module_& module);
void bind_timing(nb::module_& module);

HcclRootInfo get_root_info();
// These return an HcclComm.
nb::object init_from_root_info(uint32_t size, nb::handle root_info, uint32_t rank,
                               ConfigImage config, const InitOptions& options);
nb::object init_from_table(nb::handle path, uint32_t rank, ConfigImage config,
                           const InitOptions& options);
void destroy_comm(nb::handle comm);

}  // namespace hccl4py::flat
