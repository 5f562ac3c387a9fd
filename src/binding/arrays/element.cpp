#include "arrays/element.h"

#include <cstring>
#include <map>

#include "data_types.h"
#include "float_mode.h"
#include "half.h"

namespace hccl4py {
namespace {

struct Known {
  const char* name;
  Element::Kind kind;
  HcclDataType type;  // For a complex number, that of its parts.
};

// The one table of the element types that have a meaning here. Any other travels as bytes.
constexpr auto kKnown = std::to_array<Known>({
    {"int8", Element::kInteger, HCCL_DATA_TYPE_INT8},
    {"int16", Element::kInteger, HCCL_DATA_TYPE_INT16},
    {"int32", Element::kInteger, HCCL_DATA_TYPE_INT32},
    {"int64", Element::kInteger, HCCL_DATA_TYPE_INT64},
    {"uint8", Element::kInteger, HCCL_DATA_TYPE_UINT8},
    {"uint16", Element::kInteger, HCCL_DATA_TYPE_UINT16},
    {"uint32", Element::kInteger, HCCL_DATA_TYPE_UINT32},
    {"uint64", Element::kInteger, HCCL_DATA_TYPE_UINT64},
    {"float16", Element::kFloat, HCCL_DATA_TYPE_FP16},
    {"bfloat16", Element::kFloat, HCCL_DATA_TYPE_BFP16},
    {"float32", Element::kFloat, HCCL_DATA_TYPE_FP32},
    {"float64", Element::kFloat, HCCL_DATA_TYPE_FP64},
    {"float8_e4m3fn", Element::kOpaque, HCCL_DATA_TYPE_FP8E4M3},
    {"float8_e5m2", Element::kOpaque, HCCL_DATA_TYPE_FP8E5M2},
    {"float8_e8m0fnu", Element::kOpaque, HCCL_DATA_TYPE_FP8E8M0},
    {"complex32", Element::kComplex, HCCL_DATA_TYPE_FP16},
    {"complex64", Element::kComplex, HCCL_DATA_TYPE_FP32},
    {"complex128", Element::kComplex, HCCL_DATA_TYPE_FP64},
    {"bool", Element::kBool, HCCL_DATA_TYPE_INT8},  // No chip reduces UINT8.
});

Element element_of(const Known& known) {
  const size_t parts = known.kind == Element::kComplex ? 2 : 1;
  const size_t bytes = parts * element_bytes(known.type);
  const bool is_native = known.kind != Element::kComplex && known.kind != Element::kBool;
  return {known.name, bytes,
          known.kind, is_native ? known.type : HCCL_DATA_TYPE_UINT8,
          known.type, is_native ? 1 : bytes,
          parts};
}

using Elements = std::map<std::pair<std::string, size_t>, Element>;

Elements known_elements() {
  Elements elements;
  for (const Known& known : kKnown) {
    const Element element = element_of(known);
    elements[{element.name, element.bytes}] = element;
  }
  return elements;
}

template <class From, class To, class Function>
void convert(std::byte* data, size_t index, const Function& function) {
  From from;
  std::memcpy(&from, data + index * sizeof(From), sizeof from);
  const To to = function(from);
  std::memcpy(data + index * sizeof(To), &to, sizeof to);
}

}  // namespace

const Element& Element::named(std::string_view name, size_t bytes) {
  static Elements& elements = *new Elements(known_elements());
  const Element opaque{std::string(name),       bytes, kOpaque, HCCL_DATA_TYPE_UINT8,
                       HCCL_DATA_TYPE_RESERVED, bytes, 1};
  return elements.try_emplace({opaque.name, bytes}, opaque).first->second;
}

std::map<std::string, size_t> element_sizes() {
  std::map<std::string, size_t> sizes;
  for (const Known& known : kKnown) sizes[known.name] = element_of(known).bytes;
  return sizes;
}

uint32_t Element::engine_number() const {
  if (number == 0)
    the_engine.Hccl4pyRegisterElement(name.c_str(), bytes, static_cast<uint32_t>(reduced_units),
                                      &number);
  return number;
}

void register_known_elements() {
  for (const auto& [name, bytes] : element_sizes()) {
    const Element& element = Element::named(name, bytes);
    element.number = 0;  // A forked child's engine starts afresh.
    element.engine_number();
  }
}

void normalise_truths(std::byte* data, size_t count) {
  for (size_t i = 0; i < count; ++i) data[i] = std::byte{data[i] != std::byte{0}};
}

void widen(HcclDataType type, std::byte* data, size_t count) {
  if (!is_half(type)) return;
  const IeeeFloatMode mode;
  const auto decode = type == HCCL_DATA_TYPE_FP16 ? Fp16::decode : Bfp16::decode;
  for (size_t i = count; i-- > 0;) convert<uint16_t, float>(data, i, decode);
}

void divide_and_narrow(HcclDataType type, std::byte* data, size_t count, uint32_t divisor) {
  const IeeeFloatMode mode;
  const auto single = static_cast<float>(divisor);
  const auto encode = type == HCCL_DATA_TYPE_FP16 ? Fp16::encode : Bfp16::encode;
  for (size_t i = 0; i < count; ++i) {
    if (is_half(type)) {
      convert<float, uint16_t>(data, i, [=](float sum) { return encode(sum / single); });
    } else if (type == HCCL_DATA_TYPE_FP32) {
      convert<float, float>(data, i, [=](float sum) { return sum / single; });
    } else {
      convert<double, double>(data, i, [=](double sum) { return sum / divisor; });
    }
  }
}

}  // namespace hccl4py
