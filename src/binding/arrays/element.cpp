#include "arrays/element.h"

#include <cstring>
#include <map>

#include "float_mode.h"
#include "half.h"

namespace hccl4py {
namespace {

using Elements = std::map<std::pair<std::string, size_t>, Element>;

Elements known_elements() {
  Elements elements;
  const auto add = [&](const char* name, size_t bytes, Element::Kind kind, HcclDataType type) {
    const bool is_native = kind != Element::kComplex && kind != Element::kBool;
    elements[{name, bytes}] = {name,
                               bytes,
                               kind,
                               is_native ? type : HCCL_DATA_TYPE_UINT8,
                               type,
                               is_native ? 1 : bytes,
                               kind == Element::kComplex ? 2U : 1U};
  };
  add("int8", 1, Element::kInteger, HCCL_DATA_TYPE_INT8);
  add("int16", 2, Element::kInteger, HCCL_DATA_TYPE_INT16);
  add("int32", 4, Element::kInteger, HCCL_DATA_TYPE_INT32);
  add("int64", 8, Element::kInteger, HCCL_DATA_TYPE_INT64);
  add("uint8", 1, Element::kInteger, HCCL_DATA_TYPE_UINT8);
  add("uint16", 2, Element::kInteger, HCCL_DATA_TYPE_UINT16);
  add("uint32", 4, Element::kInteger, HCCL_DATA_TYPE_UINT32);
  add("uint64", 8, Element::kInteger, HCCL_DATA_TYPE_UINT64);
  add("float16", 2, Element::kFloat, HCCL_DATA_TYPE_FP16);
  add("bfloat16", 2, Element::kFloat, HCCL_DATA_TYPE_BFP16);
  add("float32", 4, Element::kFloat, HCCL_DATA_TYPE_FP32);
  add("float64", 8, Element::kFloat, HCCL_DATA_TYPE_FP64);
  add("float8_e4m3fn", 1, Element::kOpaque, HCCL_DATA_TYPE_FP8E4M3);
  add("float8_e5m2", 1, Element::kOpaque, HCCL_DATA_TYPE_FP8E5M2);
  add("float8_e8m0fnu", 1, Element::kOpaque, HCCL_DATA_TYPE_FP8E8M0);
  add("complex32", 4, Element::kComplex, HCCL_DATA_TYPE_FP16);
  add("complex64", 8, Element::kComplex, HCCL_DATA_TYPE_FP32);
  add("complex128", 16, Element::kComplex, HCCL_DATA_TYPE_FP64);
  // No chip reduces UINT8.
  add("bool", 1, Element::kBool, HCCL_DATA_TYPE_INT8);
  return elements;
}

template <class Stored, class Quotient>
void transform(void* data, size_t bytes, const Quotient& quotient) {
  for (size_t at = 0; at < bytes; at += sizeof(Stored)) {
    Stored value;
    std::memcpy(&value, static_cast<char*>(data) + at, sizeof value);
    value = quotient(value);
    std::memcpy(static_cast<char*>(data) + at, &value, sizeof value);
  }
}

}  // namespace

const Element& Element::named(std::string_view name, size_t bytes) {
  static Elements& elements = *new Elements(known_elements());
  const Element opaque{std::string(name),       bytes, kOpaque, HCCL_DATA_TYPE_UINT8,
                       HCCL_DATA_TYPE_RESERVED, bytes, 1};
  return elements.try_emplace({opaque.name, bytes}, opaque).first->second;
}

void divide(const Element& element, void* data, size_t bytes, uint32_t divisor) {
  const IeeeFloatMode mode;
  const auto single = static_cast<float>(divisor);
  switch (element.reduced_as) {
    case HCCL_DATA_TYPE_FP16:
      return transform<uint16_t>(
          data, bytes, [=](uint16_t x) { return Fp16::encode(Fp16::decode(x) / single); });
    case HCCL_DATA_TYPE_BFP16:
      return transform<uint16_t>(
          data, bytes, [=](uint16_t x) { return Bfp16::encode(Bfp16::decode(x) / single); });
    case HCCL_DATA_TYPE_FP32:
      return transform<float>(data, bytes, [=](float x) { return x / single; });
    default:
      return transform<double>(data, bytes, [=](double x) { return x / divisor; });
  }
}

}  // namespace hccl4py
