#include "algorithms/names.h"

#include <array>
#include <map>
#include <mutex>

#include "algorithms/call.h"
#include "support/process.h"

namespace hccl4py::engine {
namespace {

struct Method {
  std::string_view key;
  MethodName name;
};

using enum MethodName::Shows;

// From number 1.
constexpr auto kMethods = std::to_array<Method>({
    {"gather", {"gather", "", kElements | kRoot}},
    {"gather_v", {"gather_v", "", kElements | kRoot}},
    {"scatter_v", {"scatter_v", "", kElements | kRoot}},
    {"all_gather_v lengths", {"all_gather_v", "no counts", kNothing}},
    {"all_reduce list", {"all_reduce", "a list", kElements | kOp | kList}},
    {"broadcast list", {"broadcast", "a list", kElements | kRoot | kList}},
    {"all_reduce number", {"all_reduce", "a number", kNothing}},
    {"all_gather number", {"all_gather", "a number", kNothing}},
    {"broadcast number", {"broadcast", "a number", kRoot}},
    {"broadcast_object", {"broadcast_object", "", kRoot}},
    {"all_gather_object", {"all_gather_object", "", kNothing}},
    {"gather_object", {"gather_object", "", kRoot}},
    {"scatter_object", {"scatter_object", "", kRoot}},
    {"split", {"split", "", kNothing}},
    {"object", {nullptr, "", kNothing}},     // send_object and recv_object, which must match.
    {"barrier", {"barrier", "", kNothing}},  // On a chip it is an all-reduce.
    // The torch back end's.
    {"all_reduce BAND", {"all_reduce", "op=BAND", kElements}},
    {"all_reduce BOR", {"all_reduce", "op=BOR", kElements}},
    {"all_reduce BXOR", {"all_reduce", "op=BXOR", kElements}},
    {"reduce BAND", {"reduce", "op=BAND", kElements | kRoot}},
    {"reduce BOR", {"reduce", "op=BOR", kElements | kRoot}},
    {"reduce BXOR", {"reduce", "op=BXOR", kElements | kRoot}},
    {"reduce_scatter BAND", {"reduce_scatter", "op=BAND", kElements}},
    {"reduce_scatter BOR", {"reduce_scatter", "op=BOR", kElements}},
    {"reduce_scatter BXOR", {"reduce_scatter", "op=BXOR", kElements}},
    {"all_reduce AVG", {"all_reduce", "op=AVG", kElements}},
    {"reduce AVG", {"reduce", "op=AVG", kElements | kRoot}},
    {"reduce_scatter AVG", {"reduce_scatter", "op=AVG", kElements}},
    {"all_reduce PREMUL_SUM", {"all_reduce", "op=PREMUL_SUM", kElements}},
    {"reduce PREMUL_SUM", {"reduce", "op=PREMUL_SUM", kElements | kRoot}},
    {"reduce_scatter PREMUL_SUM", {"reduce_scatter", "op=PREMUL_SUM", kElements}},
});
static_assert(kMethods.size() < 32);

struct Elements {
  std::mutex mutex;
  std::map<uint32_t, ElementName> by_number;
};

Elements& elements() { return per_process<Elements>(); }

}  // namespace

uint8_t method_number(std::string_view key) {
  const auto* const found = std::ranges::find(kMethods, key, &Method::key);
  if (found == kMethods.end()) fail(HCCL_E_PARA, "there is no method ", in_quotes(key));
  return static_cast<uint8_t>(found - kMethods.begin() + 1);
}

const MethodName* find_method(uint8_t number) {
  return number >= 1 && number <= kMethods.size() ? &kMethods[number - 1].name : nullptr;
}

uint32_t register_element(const ElementName& element) {
  const auto number = static_cast<uint32_t>(Digest().add(element.name).add(element.bytes).words[0] %
                                            Signature::kElementMask) +
                      1;
  const std::lock_guard lock(elements().mutex);
  elements().by_number.try_emplace(number, element);
  return number;
}

std::optional<ElementName> find_element(uint32_t number) {
  const std::lock_guard lock(elements().mutex);
  const auto found = elements().by_number.find(number);
  return found != elements().by_number.end() ? std::optional(found->second) : std::nullopt;
}

}  // namespace hccl4py::engine
