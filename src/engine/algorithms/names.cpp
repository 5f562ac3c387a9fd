#include "algorithms/names.h"

#include <map>
#include <mutex>

#include "algorithms/call.h"
#include "support/process.h"

namespace hccl4py::engine {
namespace {

template <class Name>
class Names {
 public:
  // Returns the name that holds the number. An earlier name keeps its number.
  Name add(uint32_t number, const Name& name) {
    const std::lock_guard lock(mutex_);
    return by_number_.try_emplace(number, name).first->second;
  }

  std::optional<Name> find(uint32_t number) {
    if (number == 0) return std::nullopt;
    const std::lock_guard lock(mutex_);
    const auto found = by_number_.find(number);
    return found != by_number_.end() ? std::optional(found->second) : std::nullopt;
  }

 private:
  std::mutex mutex_;
  std::map<uint32_t, Name> by_number_;
};

uint32_t number_from(const Digest& digest, uint32_t most) {
  return static_cast<uint32_t>(digest.words[0] % most) + 1;
}

}  // namespace

uint32_t register_method(const MethodName& method) {
  const uint32_t number =
      number_from(Digest().add(method.name).add(method.subject), Signature::kMethodMask);
  const MethodName known = per_process<Names<MethodName>>().add(number, method);
  if (known.name != method.name || known.subject != method.subject) {
    fail(HCCL_E_PARA, "the methods ", in_quotes(known.name), " and ", in_quotes(method.name),
         " have the same digest; give one of them another subject");
  }
  return number;
}

uint32_t register_element(const ElementName& element) {
  const uint32_t number =
      number_from(Digest().add(element.name).add(element.bytes), Signature::kElementMask);
  per_process<Names<ElementName>>().add(number, element);
  return number;
}

std::optional<MethodName> find_method(uint32_t number) {
  return per_process<Names<MethodName>>().find(number);
}

std::optional<ElementName> find_element(uint32_t number) {
  return per_process<Names<ElementName>>().find(number);
}

}  // namespace hccl4py::engine
