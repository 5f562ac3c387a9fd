// The host engine's own calls that concern no communicator.
#include <hccl4py/host.h>

#include <algorithm>

#include "algorithms/names.h"
#include "api/submission.h"
#include "diagnostics/survey.h"
#include "rank_table/rank_table.h"
#include "rehearsal/support_matrix.h"
#include "rendezvous/introduction.h"
#include "rendezvous/secret.h"
#include "sockets/interface.h"
#include "support/control_groups.h"

using namespace hccl4py::engine;

const char* Hccl4pyGetChip() {
  const char* setting = nullptr;
  hccl_call([&] { setting = chip_profile().setting; });
  return setting;
}

HcclResult Hccl4pyCheckSupport(const char* chip, const char* operatorName, HcclDataType dataType,
                               HcclReduceOp op) {
  return hccl_call([&] {
    const auto kind = operator_named(required(operatorName, "operatorName"));
    if (!kind) fail(HCCL_E_PARA, "there is no operator ", in_quotes(operatorName));
    check_support(chip_named(required(chip, "chip")), *kind, dataType, op);
  });
}

HcclResult Hccl4pyReadRankTable(const char* path, const char* chip, uint32_t rank,
                                Hccl4pyTableFacts* facts) {
  return hccl_call([&] {
    const auto table = read_rank_table(required(path, "path"), chip_named(required(chip, "chip")));
    if (!table) {
      fail(HCCL_E_AGAIN, "rank table ", in_quotes(path),
           ": $.status says that it is initialising; an init would wait for \"completed\"");
    }
    const auto size = static_cast<uint32_t>(table->ranks.size());
    if (rank >= size)
      fail(HCCL_E_PARA, "rank table ", in_quotes(path), " has ranks 0 to ", size - 1,
           ", but the rank (RANK_ID) is ", rank);
    const RankTable::Entry& own = table->ranks[rank];
    const auto before = std::ranges::count(std::span(table->ranks).first(rank), own.server,
                                           &RankTable::Entry::server);
    *required(facts, "facts") = {size, static_cast<uint32_t>(table->server_count()), own.device,
                                 static_cast<uint32_t>(before)};
  });
}

HcclResult Hccl4pyIntroduce(const Hccl4pyIntroduction* introduction, const char** answer) {
  return hccl_call([&] {
    thread_local std::string handed_out;
    handed_out = introduce(*required(introduction, "introduction"));
    *required(answer, "answer") = handed_out.c_str();
  });
}

HcclResult Hccl4pySetDefaultAddress(const char* ip) {
  return hccl_call([&] { set_default_address(required(ip, "ip")); });
}

HcclResult Hccl4pyGetInterface(const char** text) {
  return hccl_call([&] {
    thread_local std::string handed_out;
    allowed_ports();
    const std::optional<Interface> chosen = chosen_interface();
    const Interface interface = chosen ? *chosen : first_interface();
    handed_out = concat(interface.name, " (", ip_text(interface.address), ")");
    *required(text, "text") = handed_out.c_str();
  });
}

HcclResult Hccl4pyGetSecret(const char** secret, const char** advice) {
  return hccl_call([&] {
    thread_local Secret handed_out;
    handed_out = load_secret();
    *required(secret, "secret") = handed_out.value.c_str();
    *required(advice, "advice") = handed_out.advice.c_str();
  });
}

HcclResult Hccl4pySurvey(const char** json) {
  return hccl_call([&] {
    thread_local std::string handed_out;
    handed_out = survey_ranks();
    *required(json, "json") = handed_out.c_str();
  });
}

HcclResult Hccl4pyGetCpuQuota(uint64_t* millicores) {
  return hccl_call([&] { *required(millicores, "millicores") = read_cpu_quota().millicores; });
}

HcclResult Hccl4pyGetAvailableMemory(uint64_t* bytes) {
  return hccl_call([&] { *required(bytes, "bytes") = available_memory_bytes(); });
}

HcclResult Hccl4pyRegisterElement(const char* name, uint64_t bytes, uint32_t parts,
                                  uint32_t* element) {
  return hccl_call([&] {
    *required(element, "element") =
        register_element({required(name, "name"), bytes, std::max(parts, 1U)});
  });
}

HcclResult Hccl4pyRegisterMethod(const char* name, const char* subject, uint32_t shows,
                                 uint32_t* method) {
  return hccl_call([&] {
    *required(method, "method") = register_method(
        {printable(required(name, "name")), printable(required(subject, "subject")), shows});
  });
}

void Hccl4pyDescribeCalls(const Hccl4pyCallDescription* descriptions) {
  call_descriptions = descriptions;
}
