#include "rehearsal/rules.h"

#include <filesystem>
#include <map>
#include <mutex>

#include "runtime/devices.h"
#include "runtime/heap.h"
#include "support/environment.h"
#include "transport/topology.h"

namespace hccl4py::engine::rehearsal {

void check_settings() {
  if (const Chip wanted = chip_in_environment();
      wanted != Chip::kNone && wanted != rehearsed_chip()) {
    fail(HCCL_E_PARA, "HCCL4PY_CHIP is ", profile_of(wanted).setting,
         ", but this process has already begun as ", chip_profile().product,
         "; set it before the first call of hccl4py, or use hccl4py.spawn");
  }
  if (!rehearsing_atlas()) return;
  const auto pcie = environment_number("HCCL_INTRA_PCIE_ENABLE", 0, 1);
  const auto roce = environment_number("HCCL_INTRA_ROCE_ENABLE", 0, 1);
  if ((pcie == 1 && roce == 1) || (pcie == 0 && !roce) || (roce == 0 && !pcie)) {
    fail(HCCL_E_PARA, chip_profile().product,
         " takes neither HCCL_INTRA_PCIE_ENABLE and HCCL_INTRA_ROCE_ENABLE both at 1, nor one of "
         "them alone at 0; set one to 1 and the other to 0, or unset both");
  }
}

void check_deterministic_mode(int32_t mode) {
  if (mode == 2 && rehearsed_chip() == Chip::kA3)
    fail(HCCL_E_NOT_SUPPORT, "Atlas A3 has no strict mode");
}

void check_table_path(Chip chip, const std::string& path) {
  if (chip != Chip::kA2 && chip != Chip::kA3) return;
  const std::string resolved = std::filesystem::canonical(path);
  if (!resolved.ends_with(".json") || resolved.find(".json") != resolved.size() - 5) {
    fail(HCCL_E_INTERNAL, "rank table ", in_quotes(path), ": ", profile_of(chip).product,
         " needs a path that ends in .json, and has that nowhere else");
  }
}

void check_table_device(const std::string& path, Rank rank, uint32_t listed_device) {
  const auto listed = static_cast<int32_t>(listed_device);
  if (!rehearsing() || listed == physical_device(require_device())) return;
  bool is_visible = false;
  for (int32_t device = 0; device < device_count(); ++device)
    is_visible |= physical_device(device) == listed;
  fail(HCCL_E_UNAVAIL, "rank table ", in_quotes(path), " gives rank ", rank, " the device_id ",
       listed_device,
       is_visible ? concat(", but this thread's device is ", physical_device(require_device()))
                  : concat(", which is not among this process's ", device_count(), " devices"));
}

void check_devices_differ(std::span<const Member> roster) {
  if (!rehearsing()) return;
  std::map<std::pair<Digest, int32_t>, size_t> users;
  for (size_t rank = 0; rank < roster.size(); ++rank) {
    const auto [other, is_first] =
        users.emplace(std::pair(roster[rank].machine, roster[rank].physical_device), rank);
    if (!is_first) {
      fail(HCCL_E_PARA, "ranks ", other->second, " and ", rank, " are both on device ",
           roster[rank].physical_device, ", and a chip needs one device for each rank");
    }
  }
}

// Huawei's docs allow a null send buffer on ranks other than the root.
void check_scatter_input(const void* send) {
  if (send == nullptr && rehearsed_chip() == Chip::k950) {
    fail(HCCL_E_PTR,
         "send_data is null, which Ascend 950 refuses on every rank up to CANN 9.2.0-beta.1; off "
         "the root, pass recv_data");
  }
}

void check_type_across_servers(Operator kind, HcclDataType type, size_t servers) {
  if (rehearsed_chip() == Chip::k950 && reduces(kind) && element_bytes(type) == 8 && servers > 1) {
    fail(HCCL_E_NOT_SUPPORT, "data_type is ", name_of(type),
         ", which Ascend 950 reduces within one server only, up to CANN 9.2.0-beta.2; use a 32-bit "
         "type");
  }
}

// Equal pointers are forbidden by the documentation, and not checked by the library.
void check_not_in_place(const Collective& call) {
  if (rehearsing() && call.send != nullptr && call.send == call.recv) {
    fail(HCCL_E_PARA, "send_data and recv_data are the same buffer, which a chip forbids in ",
         name_of(call.kind()));
  }
}

void check_displacements(std::span<const Block> blocks) {
  if (rehearsing() && blocks.size() == 1 && blocks.front().offset != 0) {
    fail(HCCL_E_PARA,
         "the displacement is not 0, and a chip ignores it when there is one rank; add "
         "it to the address instead");
  }
}

void check_grouped(Operator kind) {
  if (!rehearsing()) return;
  const bool is_950 = rehearsed_chip() == Chip::k950;
  if (kind == Operator::kBatchSendRecv || (is_950 && !is_point_to_point(kind)))
    fail(HCCL_E_NOT_SUPPORT, chip_profile().product, " takes no ", name_of(kind), " in a group");
  if (kind == Operator::kReduce || kind == Operator::kAllToAll) {
    fail(HCCL_E_NOT_SUPPORT, "in a group, ", chip_profile().product, " loses some arguments of ",
         name_of(kind), "; call it outside");
  }
}

void check_exchanged_types(HcclDataType send_type, HcclDataType recv_type) {
  if (rehearsed_chip() == Chip::k950 && element_bytes(send_type) != element_bytes(recv_type)) {
    fail(HCCL_E_PARA,
         "send_type and recv_type differ in size, and Ascend 950 would silently use recv_type for "
         "both");
  }
}

// Huawei's docs forbid two items for one peer and direction, on every chip. Ascend 950 sorts a
// peer's items by size, but A2 and A3 keep their order, and torch's pipelines rely on that order.
void check_batch(std::span<const Transfer> transfers, Rank size) {
  if (!rehearsing()) return;
  std::vector<bool> seen(size_t{2} * size);
  for (const Transfer& transfer : transfers) {
    const size_t line = size_t{2} * transfer.peer() + (transfer.is_send() ? 1 : 0);
    if (seen[line]) {
      const std::string fault = concat(
          "a batch has two ", name_of(transfer.signature.kind), "s for rank ", transfer.peer(),
          ", which HCCL's docs forbid, and Ascend 950 silently reorders; use one item per peer and "
          "direction");
      if (rehearsed_chip() == Chip::k950) fail(HCCL_E_PARA, fault);
      static std::once_flag warned;
      std::call_once(warned, warn, fault);
    }
    seen[line] = true;
  }
}

bool never_times_out(Operator kind) { return kind == Operator::kBarrier && rehearsing_atlas(); }

void check_stream_device(int32_t stream_device) {
  if (rehearsing() && stream_device != require_device()) {
    fail(ACL_ERROR_RT_STREAM_CONTEXT, "the stream belongs to device ", stream_device,
         ", but this thread's device is ", require_device());
  }
}

void check_queued_copy(const void* to, const void* from, aclrtMemcpyKind kind) {
  if (!rehearsing()) return;
  if (kind == ACL_MEMCPY_HOST_TO_HOST)
    fail(HCCL_E_NOT_SUPPORT, "a chip cannot queue a copy from host to host");
  for (const void* address : {to, from}) {
    if (reinterpret_cast<uintptr_t>(address) % 64 != 0 && Heap::instance().find(address)) {
      static std::once_flag warned;
      std::call_once(warned, warn,
                     "a queued copy has an address that is not aligned to 64 bytes. The manuals of "
                     "CANN 8.5 and 9.0 forbid that, though their runtime does not check it, and "
                     "9.1 has dropped the rule");
    }
  }
}

}  // namespace hccl4py::engine::rehearsal
