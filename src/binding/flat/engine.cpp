// The host engine's own calls that init() and the commands need, on either back end.
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include <tuple>

#include "abi/arguments.h"
#include "abi/monitor.h"
#include "arrays/element.h"
#include "data_types.h"
#include "flat/flat.h"
#include "launchers.h"

namespace hccl4py::flat {
namespace {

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

// Python's side of an introduction, for the engine to call with the GIL released.
struct Introducer {
  template <class Action>
  bool run(const Action& action) {
    const WithGil gil(thread);
    try {
      action();
    } catch (const nb::python_error&) {
      thrown = std::current_exception();
    }
    return !thrown;
  }
  static bool goes_on(void* self) { return static_cast<Introducer*>(self)->run(check_signals); }
  static const char* answer(void* argument, const char* entries) {
    auto& self = *static_cast<Introducer*>(argument);
    return self.run([&] { self.text = text_of(call_or_park(self.make_answer, decode(entries))); })
               ? self.text.c_str()
               : nullptr;
  }

  nb::handle make_answer;
  PyThreadState* thread = PyThreadState_Get();
  std::string text{};
  std::exception_ptr thrown{};
};

std::string introduce(nb::handle job, const std::string& ip, uint16_t port, uint32_t rank,
                      uint32_t size, double seconds, const std::string& setting, nb::handle source,
                      const std::string& job_setting, const std::string& port_setting,
                      const std::string& entry, nb::handle make_answer) {
  Introducer introducer{make_answer};
  const std::string job_text = text_of(job);
  const std::string source_text = text_of(source);
  const Hccl4pyIntroduction introduction{
      job_text.c_str(),
      ip.empty() ? nullptr : ip.c_str(),
      port,
      rank,
      size,
      static_cast<uint64_t>(std::clamp(seconds, 0.0, 1e9) * 1000),
      setting.c_str(),
      source_text.c_str(),
      job_setting.c_str(),
      port_setting.c_str(),
      entry.c_str(),
      Introducer::goes_on,
      Introducer::answer,
      &introducer};
  const char* answer = nullptr;
  const HcclResult code = [&, &engine = engine_library()] {
    const WithoutGil released;
    return engine.Hccl4pyIntroduce(&introduction, &answer);
  }();
  if (introducer.thrown) std::rethrow_exception(introducer.thrown);
  check_engine(code);
  return answer;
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

uint64_t available_memory() {
  uint64_t bytes = 0;
  check_engine(engine_library().Hccl4pyGetAvailableMemory(&bytes));
  return bytes;
}

std::string survey() {
  if (library().is_engine()) register_known_elements();
  const char* json = nullptr;
  check_engine(engine_library().Hccl4pySurvey(&json));
  return json;
}

std::string host_interface() {
  const char* text = nullptr;
  check_engine(engine_library().Hccl4pyGetInterface(&text));
  return text;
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
  module.def("introduce", introduce, "job"_a, "ip"_a, "port"_a, "rank"_a, "size"_a, "seconds"_a,
             "setting"_a, "source"_a, "job_setting"_a, "port_setting"_a, "entry"_a, "answer"_a);
  module.def("secret", secret);
  module.def("host_interface", host_interface);
  module.def("twin_root_info", Monitor::make_root_info);
  module.def(
      "opens_port",
      [](const HcclRootInfo& root_info) {
        bool opens = false;
        check_engine(engine_library().Hccl4pyRootInfoOpensPort(&root_info, &opens));
        return opens;
      },
      "root_info"_a);
  module.def("cpu_quota_millicores", cpu_quota_millicores);
  module.def("available_memory", available_memory);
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
