// A signature in words, as the program made the call.
#include <hccl4py/host.h>

#include "algorithms/call.h"
#include "algorithms/names.h"
#include "chip/chip.h"

namespace hccl4py::engine {
namespace {

class Arguments {
 public:
  template <class... Parts>
  void add(const Parts&... parts) {
    text_ += concat(text_.empty() ? "" : ", ", parts...);
  }
  const std::string& text() const { return text_; }

 private:
  std::string text_;
};

// `count` is in units of `type`.
std::string elements(const Signature& call, uint64_t count, uint32_t type) {
  const auto data_type = static_cast<HcclDataType>(type);
  if (call.element == 0) return concat("count=", count, ", type=", name_of(data_type));
  const uint64_t bytes = count * element_bytes(data_type);
  const std::optional<ElementName> element = find_element(call.element);
  if (!element) return concat("bytes=", bytes, ", type=one that this process has not used");
  const uint64_t own_count =
      reduces(call.kind) ? count / element->parts : bytes / std::max<uint64_t>(element->bytes, 1);
  return concat("count=", own_count, ", type=", printable(element->name));
}

const char* spelling(Combine combine) {
  constexpr std::array kNames{"SUM", "PROD", "MAX",  "MIN", "AVG", "AVG",
                              "MAX", "MIN",  "BAND", "BOR", "BXOR"};
  return combine <= Combine::kXor ? kNames[static_cast<size_t>(combine)] : "?";
}

void add_operator_arguments(const Signature& call, Arguments& arguments) {
  const std::string own = elements(call, call.count, call.type);
  switch (call.kind) {
    case Operator::kBarrier:
      return;
    case Operator::kAllToAllV:
      return arguments.add("send ", own, "; recv ", elements(call, call.detail, call.recv_type));
    case Operator::kAllGatherV:
    case Operator::kReduceScatterV:
    case Operator::kAllToAllVC:
      arguments.add("send ", own);
      if (reduces(call.kind)) arguments.add("op=", spelling(call.combine));
      return arguments.add(
          "digest of all counts",
          rehearsing() && call.kind != Operator::kAllToAllVC ? " and displacements=" : "=",
          std::hex, call.detail);
    default:
      arguments.add(own);
  }
  if (reduces(call.kind)) arguments.add("op=", spelling(call.combine));
  if (has_root(call.kind)) arguments.add("root=", call.detail);
}

void add_method_arguments(const Signature& call, const MethodName& method, Arguments& arguments) {
  // A method with a root that HCCL lacks is an all-to-all, in which one direction is empty.
  const bool is_exchange = call.kind == Operator::kAllToAllV;
  if (!method.subject.empty()) arguments.add(method.subject);
  if ((method.shows & HCCL4PY_SHOW_LIST) != 0)
    arguments.add("digest of its ", is_point_to_point(call.kind) ? "tag, " : "",
                  "keys, sizes and types=", std::hex, call.tag);
  if ((method.shows & HCCL4PY_SHOW_ELEMENTS) != 0) {
    const uint64_t count = std::max<uint64_t>(call.count, is_exchange ? call.detail : 0);
    if (count != 0 || !is_exchange) arguments.add(elements(call, count, call.type));
  }
  if ((method.shows & HCCL4PY_SHOW_OP) != 0) arguments.add("op=", spelling(call.combine));
  if ((method.shows & HCCL4PY_SHOW_ROOT) != 0)
    arguments.add("root=", has_root(call.kind) ? call.detail : call.tag);
}

}  // namespace

std::string Signature::name() const {
  const std::optional<MethodName> named = find_method(method);
  if (!named) return name_of(kind);
  return named->name.starts_with('_') ? name_of(kind) + named->name : named->name;
}

std::string Signature::describe() const {
  Arguments arguments;
  const std::optional<MethodName> named = find_method(method);
  if (named) {
    add_method_arguments(*this, *named, arguments);
  } else {
    if (method != 0) arguments.add("part of a method that this process does not know");
    add_operator_arguments(*this, arguments);
  }
  if (is_point_to_point(kind)) arguments.add("peer=", is_from_any() ? "any" : concat(detail));
  const bool is_list = named && (named->shows & HCCL4PY_SHOW_LIST) != 0;
  if (is_point_to_point(kind) && tag != 0 && !is_list) arguments.add("tag=", tag);
  return concat(name(), "(", arguments.text(), ")");
}

std::string Signature::name_by_number() const {
  return concat(is_point_to_point(kind) ? "transfer #" : "collective #", number,
                origin != 0 ? " of the callbacks" : "");
}

std::string Signature::describe_numbered() const {
  if (kind == Operator::kNone) return "none yet";
  // A receive from any source is numbered among those from its sender.
  if (is_from_any() || number == 0) return describe();
  // An all-to-all has counts only in the signature for one peer.
  if (kind == Operator::kAllToAllV && method == 0 && count == 0 && detail == 0)
    return name_by_number() + ", " + name();
  return name_by_number() + ", " + describe();
}

}  // namespace hccl4py::engine
