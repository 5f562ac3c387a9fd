// The host engine's own calls that init() and the commands need, on either back end.
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include "abi/arguments.h"
#include "arrays/element.h"
#include "data_types.h"
#include "flat/flat.h"
#include "launchers.h"

namespace hccl4py::flat {
namespace {

void check_engine(HcclResult code) {
  if (code != HCCL_SUCCESS) throw Failure{code, "", recent_explanation(engine_library())};
}

auto read_rank_table(nb::handle path, nb::handle chip, nb::handle rank) {
  Hccl4pyTableFacts facts{};
  check_engine(engine_library().Hccl4pyReadRankTable(to_path(path).c_str(), to_path(chip).c_str(),
                                                     to_rank(rank, "rank"), &facts));
  return std::tuple(facts.rankCount, facts.serverCount, facts.deviceId, facts.localRank);
}

bool chip_supports(const std::string& chip, const std::string& name, uint32_t type, uint32_t op) {
  const HcclResult code = engine_library().Hccl4pyCheckSupport(
      chip.c_str(), name.c_str(), static_cast<HcclDataType>(type), static_cast<HcclReduceOp>(op));
  recent_explanation(engine_library());
  return code == HCCL_SUCCESS;
}

nb::tuple secret() {
  const char* value = nullptr;
  const char* advice = nullptr;
  check_engine(engine_library().Hccl4pyGetSecret(&value, &advice));
  return nb::make_tuple(nb::bytes(value), decode(advice));
}

uint64_t cpu_quota_millicores() {
  uint64_t millicores = 0;
  check_engine(engine_library().Hccl4pyGetCpuQuota(&millicores));
  return millicores;
}

std::string survey() {
  if (library().is_engine()) register_known_elements();
  const char* json = nullptr;
  check_engine(engine_library().Hccl4pySurvey(&json));
  return json;
}

nb::list launchers() {
  nb::list rows;
  for (const auto& [rank, size, local_rank, local_size, machines, job, master, needs] : kLaunchers)
    rows.append(nb::make_tuple(rank, size, local_rank, local_size, machines, job, master, needs));
  return rows;
}

}  // namespace

void bind_engine_calls(nb::module_& module) {
  module.def("read_rank_table", read_rank_table, "path"_a, "chip"_a, "rank"_a);
  module.def("chip_supports", chip_supports, "chip"_a, "operator"_a, "data_type"_a, "reduce_op"_a);
  module.def("survey", survey);
  module.def("secret", secret);
  module.def("cpu_quota_millicores", cpu_quota_millicores);
  module.def("launchers", launchers);
  module.def("hydra_proxy", hydra_proxy);
  module.def(
      "set_default_address",
      [](const std::string& ip) {
        check_engine(engine_library().Hccl4pySetDefaultAddress(ip.c_str()));
      },
      "ip"_a);
  module.def(
      "data_type_bytes",
      [](uint32_t type) { return element_bytes(static_cast<HcclDataType>(type)); }, "data_type"_a);
}

}  // namespace hccl4py::flat
