#include "rehearsal/support_matrix.h"

#include <array>

namespace hccl4py::engine {
namespace {

using TypeSet = uint32_t;

template <class... Types>
constexpr TypeSet set_of(Types... types) {
  return ((TypeSet{1} << types) | ...);
}

constexpr TypeSet kInt64 = set_of(HCCL_DATA_TYPE_INT64);
constexpr TypeSet kReducible =
    set_of(HCCL_DATA_TYPE_INT8, HCCL_DATA_TYPE_INT16, HCCL_DATA_TYPE_INT32, HCCL_DATA_TYPE_INT64,
           HCCL_DATA_TYPE_FP16, HCCL_DATA_TYPE_FP32, HCCL_DATA_TYPE_BFP16);
constexpr TypeSet kReducibleOn950 = kReducible | set_of(HCCL_DATA_TYPE_UINT64, HCCL_DATA_TYPE_FP64);
constexpr TypeSet kNumbers =
    kReducibleOn950 | set_of(HCCL_DATA_TYPE_UINT8, HCCL_DATA_TYPE_UINT16, HCCL_DATA_TYPE_UINT32);
constexpr TypeSet kFloat8 = set_of(HCCL_DATA_TYPE_HIF8, HCCL_DATA_TYPE_FP8E4M3,
                                   HCCL_DATA_TYPE_FP8E5M2, HCCL_DATA_TYPE_FP8E8M0);
constexpr TypeSet kEverything = kNumbers | kFloat8 | set_of(HCCL_DATA_TYPE_INT128);
constexpr TypeSet kMultipliable = ~set_of(HCCL_DATA_TYPE_INT16, HCCL_DATA_TYPE_BFP16);

struct Support {
  TypeSet moved;
  TypeSet reduced;
  TypeSet multiplied;  // Of those reduced.
  TypeSet reduced_v;   // By reduce_scatter_v.
  TypeSet multiplied_v;
};

// clang-format off
constexpr std::array<Support, 4> kMatrix{{
    //          moved               reduced          multiplied     reduced_v             multiplied_v
    /* none */ {kEverything,        kNumbers,        kNumbers,      kNumbers,             kNumbers},
    /* A2   */ {kNumbers,           kReducible,      kMultipliable, kReducible & ~kInt64, 0},
    /* A3   */ {kNumbers,           kReducible,      kMultipliable, kReducible,           0},
    /* 950  */ {kNumbers | kFloat8, kReducibleOn950, kMultipliable, kReducible,           kMultipliable},
}};
// clang-format on

std::string list_types(TypeSet types) {
  std::string text;
  for (size_t type = 0; type < kTypes.size(); ++type) {
    if ((types >> type & 1) != 0) text += concat(text.empty() ? "" : ", ", kTypes[type].name);
  }
  return text.empty() ? "no type" : text;
}

[[noreturn, gnu::cold, gnu::noinline]] void refuse(Chip chip, Operator kind, HcclDataType type,
                                                   HcclReduceOp op, TypeSet taken,
                                                   const char* argument) {
  const std::string call = concat(name_of(kind), reduces(kind) ? " with " + name_of(op) : "");
  fail(HCCL_E_NOT_SUPPORT, argument, " is ", name_of(type), ", but on ", profile_of(chip).product,
       " ", call, " takes ", list_types(taken));
}

}  // namespace

void check_support(Chip chip, Operator kind, HcclDataType type, HcclReduceOp op,
                   const char* argument) {
  if (element_bytes(type) == 0)
    fail(HCCL_E_NOT_SUPPORT, argument, " is ", static_cast<int>(type),
         ", which is not an HcclDataType");
  const Support& support = kMatrix[static_cast<size_t>(chip)];
  TypeSet taken = support.moved;
  if (reduces(kind)) {
    if (op > HCCL_REDUCE_MIN)
      fail(HCCL_E_NOT_SUPPORT, "reduce_op is ", static_cast<int>(op),
           ", which is not an HcclReduceOp");
    const bool is_v = kind == Operator::kReduceScatterV;
    taken = is_v ? support.reduced_v : support.reduced;
    if (op == HCCL_REDUCE_PROD) taken &= is_v ? support.multiplied_v : support.multiplied;
  }
  if ((taken >> type & 1) == 0) refuse(chip, kind, type, op, taken, argument);
}

}  // namespace hccl4py::engine
