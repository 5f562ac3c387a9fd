#include "abi/config.h"

#include <strings.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "abi/arguments.h"
#include "abi/failure.h"

namespace hccl4py {
namespace {

struct Field {
  enum Kind : uint8_t { kUnsigned, kSigned, kText };

  const char* name;
  size_t offset;
  size_t bytes;
  Kind kind;
  uint32_t least_capability;  // Below this, the release is known to drop the field.
  const char* doc;

  char* in(HcclCommConfig& config) const { return reinterpret_cast<char*>(&config) + offset; }
  const char* in(const HcclCommConfig& config) const {
    return reinterpret_cast<const char*>(&config) + offset;
  }
  bool is_set(const HcclCommConfig& config) const {
    return std::memcmp(in(config), in(Config().fields), bytes) != 0;
  }
};

// CANN 8.5 reports 11, and ends before hcclQos. Ascend 950 reports 10, and has every field.
constexpr uint32_t kCann85 = 11;

#define HCCL4PY_FIELD(name, kind, least_capability, doc)                              \
  Field {                                                                             \
    #name, offsetof(HcclCommConfig, name), sizeof(HcclCommConfig::name), Field::kind, \
        least_capability, doc                                                         \
  }

constexpr std::array kFields{
    HCCL4PY_FIELD(
        hcclBufferSize, kUnsigned, 0,
        "The size of each of the communicator's two staging buffers on the device, in MiB. "
        "Unset: HCCL_BUFFSIZE, or else 200."),
    HCCL4PY_FIELD(hcclDeterministic, kUnsigned, 0,
                  "Whether reductions give the same bits on every run: 0 not promised, 1 yes, 2 in "
                  "a fixed order too. Unset: HCCL_DETERMINISTIC."),
    HCCL4PY_FIELD(
        hcclCommName, kText, 3,
        "The communicator's name in errors and logs, unique on its device; at most 127 bytes."),
    HCCL4PY_FIELD(hcclUdi, kText, 3,
                  "A label of the user's, which HCCL repeats in its errors; at most 127 bytes."),
    HCCL4PY_FIELD(
        hcclOpExpansionMode, kUnsigned, 4,
        "Which processor plans an operator's steps: 0 the chip's default, 1 the host, 2 the AI "
        "CPU, 3 the vector cores, 4 those only; on Ascend 950 also 5 and 6, the CCU."),
    HCCL4PY_FIELD(
        hcclRdmaTrafficClass, kUnsigned, 5,
        "The traffic class of RDMA packets, which is 4 times their DSCP: 0 to 252. Unset: 132."),
    HCCL4PY_FIELD(
        hcclRdmaServiceLevel, kUnsigned, 5,
        "The priority of RDMA packets, to match the switches' flow control: 0 to 7. Unset: 4."),
    HCCL4PY_FIELD(hcclWorldRankID, kUnsigned, 6,
                  "This rank's number in the whole job, for the network's load balancing."),
    HCCL4PY_FIELD(
        hcclJobID, kUnsigned, 7,
        "A number for the job, for the network's load balancing. On the host engine it tells "
        "apart jobs that share a rank table."),
    HCCL4PY_FIELD(
        aclGraphZeroCopyEnable, kUnsigned, 8,
        "1 lets reductions in a captured graph skip the staging buffers, which may change "
        "their bits; 0 does not."),
    HCCL4PY_FIELD(hcclExecTimeOut, kSigned, 9,
                  "How long a call waits for its peers, in seconds; 0 means for ever. Unset: "
                  "HCCL_EXEC_TIMEOUT."),
    HCCL4PY_FIELD(hcclAlgo, kText, 10,
                  "The algorithms between servers, in the syntax of HCCL_ALGO, such as "
                  "'level0:NA;level1:ring'; at most 1599 bytes."),
    HCCL4PY_FIELD(
        hcclRetryEnable, kText, 11,
        "On Atlas A3, whether a failed operator is retried between servers (L1) and between "
        "pods (L2), such as 'L1:1,L2:0'; at most 49 bytes."),
    HCCL4PY_FIELD(hcclRetryParams, kText, 11,
                  "On Atlas A3, the number of retries and their pauses in ms, such as "
                  "'MaxCnt:3,HoldTime:5000,IntervalTime:1000'; at most 127 bytes."),
    HCCL4PY_FIELD(
        hcclBufferName, kText, 12,
        "Communicators with equal names here share their staging buffers, and must share a "
        "stream; at most 127 bytes."),
    HCCL4PY_FIELD(
        hcclQos, kUnsigned, 10,
        "The priority of the traffic between NPUs: 0 to 7. Unset: 6, or 4 on Ascend 950."),
    HCCL4PY_FIELD(
        hcclSymWinMaxMemSizePerRank, kUnsigned, 10,
        "On Atlas A3, the address space kept for each rank's symmetric windows, in GB. Unset: 16."),
    HCCL4PY_FIELD(
        hcclChannelSqDepth, kUnsigned, 10,
        "On Ascend 950, the entries in a channel's send queue: at least 16, rounded up to a "
        "power of two."),
    HCCL4PY_FIELD(
        hcclChannelScqDepth, kUnsigned, 10,
        "On Ascend 950, the entries in the queue of a channel's completed sends: at least 64."),
};

#undef HCCL4PY_FIELD

nb::object read_field(const Config& config, const Field& field) {
  if (field.kind == Field::kText) return nb::str(field.in(config.fields));
  uint64_t value = 0;
  std::memcpy(&value, field.in(config.fields), field.bytes);
  return field.kind == Field::kSigned ? nb::int_(static_cast<int32_t>(value)) : nb::int_(value);
}

void write_text(Config& config, const Field& field, nb::handle value) {
  if (!nb::isinstance<nb::str>(value))
    raise(PyExc_TypeError, field.name, " must be a str, not ", type_name_of(value));
  const auto encoded = nb::borrow<nb::bytes>(value.attr("encode")());
  if (encoded.size() >= field.bytes)
    raise(PyExc_ValueError, field.name, " has ", encoded.size(), " bytes, but holds at most ",
          field.bytes - 1);
  if (std::strlen(encoded.c_str()) != encoded.size())
    raise(PyExc_ValueError, field.name, " must not contain a NUL character");
  std::strncpy(field.in(config.fields), encoded.c_str(), field.bytes);
}

void write_field(Config& config, const Field& field, nb::handle value) {
  if (field.kind == Field::kText) return write_text(config, field, value);
  const uint64_t number =
      field.kind == Field::kSigned
          ? static_cast<uint32_t>(to_int32(value, field.name))
          : to_unsigned_slowly(value, field.name, UINT64_MAX >> (64 - 8 * field.bytes));
  std::memcpy(field.in(config.fields), &number, field.bytes);
}

Config make_config(const nb::dict& values) {
  Config config;
  for (const auto [key, value] : values) {
    const std::string name = text_of(key);
    const auto* const field = std::ranges::find(kFields, name, &Field::name);
    if (field == kFields.end())
      raise(PyExc_TypeError, "HcclCommConfig has no field '", name,
            "'; the names are C's, such as hcclBufferSize");
    write_field(config, *field, value);
  }
  return config;
}

nb::dict set_fields(const Config& config) {
  nb::dict values;
  for (const Field& field : kFields) {
    if (field.is_set(config.fields)) values[field.name] = read_field(config, field);
  }
  return values;
}

void set_identity(HcclCommConfig& config, uint64_t size, uint32_t version) {
  std::memcpy(config.reserved, &size, sizeof size);
  std::memcpy(config.reserved + 12, &version, sizeof version);
}

// The oldest releases have no "not set" for these two fields, so the environment is read here.
void spell_out_defaults(HcclCommConfig& config) {
  const auto variable = [](const char* name) {
    const char* const value = std::getenv(name);
    return value != nullptr ? value : "";
  };
  if (config.hcclBufferSize == UINT32_MAX) {
    const auto mib = static_cast<uint32_t>(std::strtoul(variable("HCCL_BUFFSIZE"), nullptr, 10));
    config.hcclBufferSize = mib != 0 ? mib : 200;
  }
  if (config.hcclDeterministic == UINT32_MAX) {
    const char* const mode = variable("HCCL_DETERMINISTIC");
    config.hcclDeterministic = strcasecmp(mode, "true") == 0     ? 1
                               : strcasecmp(mode, "strict") == 0 ? 2
                                                                 : 0;
  }
}

}  // namespace

ConfigImage::ConfigImage(nb::handle config) {
  if (!config.is_none() && !nb::isinstance<Config>(config)) {
    raise(PyExc_TypeError, "config must be an HcclCommConfig or None, not ", type_name_of(config));
  }
  HcclCommConfig& fields = image_.config;
  HcclCommConfigInit(&fields);
  const std::optional<uint32_t> reported = config_capability();
  const uint32_t capability = reported.value_or(0);
  for (const Field& field : kFields) {
    if (config.is_none() || !field.is_set(nb::cast<const Config&>(config).fields)) continue;
    // Field by field, so that the padding stays zero.
    std::memcpy(field.in(fields), field.in(nb::cast<const Config&>(config).fields), field.bytes);
    is_default_ = false;
    if (capability < field.least_capability ||
        (capability == kCann85 && field.offset >= offsetof(HcclCommConfig, hcclQos))) {
      throw Failure{HCCL_E_NOT_SUPPORT, "",
                    std::string("this CANN release would silently drop config.") + field.name +
                        "; leave it unset, or upgrade"};
    }
  }
  // No release has version 12 yet, and each logs a warning for a version above its own.
  if (fields.hcclChannelScqDepth == HCCL_COMM_SCQ_DEPTH_CONFIG_NOT_SET) {
    set_identity(fields, sizeof fields, 11);
    fields.hcclChannelScqDepth = 0;
  }
  if (capability <= 4) spell_out_defaults(fields);
  if (!reported) {
    set_identity(fields, 32, 1);
  } else if (capability <= 8) {
    // Version 7 has three other fields here, each unset as all ones, and the zero-copy flag after
    // them.
    const uint8_t zero_copy = fields.aclGraphZeroCopyEnable;
    set_identity(fields, 328, zero_copy != 0 ? 7 : 6);
    char* const bytes = reinterpret_cast<char*>(&fields);
    std::memset(bytes + 312, 0xFF, 12);
    bytes[324] = static_cast<char>(zero_copy);
  }
}

void ConfigImage::allow_waits_of(double seconds) {
  constexpr double kShortestDefault = 1091;
  constexpr double kLongestDefault = 1836;
  if (seconds < kShortestDefault ||
      config_capability().value_or(0) <= HCCL_COMM_CONFIG_EXEC_TIMEOUT ||
      image_.config.hcclExecTimeOut >= 0)
    return;
  // The limit is only ever raised. HCCL_EXEC_TIMEOUT=0 means no limit, and a malformed value is
  // left for the library to refuse.
  double limit = seconds + 10;
  const char* const variable = std::getenv("HCCL_EXEC_TIMEOUT");
  if (variable == nullptr || *variable == '\0') {
    limit = std::max(limit, kLongestDefault);
  } else if (const double given = std::strtod(variable, nullptr); given <= 0 || given >= limit) {
    return;
  }
  image_.config.hcclExecTimeOut = limit < INT32_MAX / 2 ? static_cast<int32_t>(limit) : 0;
  is_default_ = false;
}

void bind_config(nb::module_& module) {
  nb::class_<Config> type(
      module, "HcclCommConfig",
      "Options for a communicator, with C's field names. Fields start as \"not set\".\n\n"
      "Raises TypeError for an unknown field, and ValueError for a string that is too long.");
  type.def(
          "__init__",
          [](Config* self, const nb::kwargs& fields) { new (self) Config(make_config(fields)); },
          "fields"_a)
      .def("__getstate__", [](const Config& self) { return nb::make_tuple(set_fields(self)); })
      .def("__setstate__",
           [](Config* self, const nb::tuple& state) {
             new (self) Config(make_config(nb::cast<nb::dict>(state[0])));
           })
      .def(
          "__eq__",
          [](const Config& self, const Config& other) {
            return set_fields(self).equal(set_fields(other));
          },
          nb::is_operator())
      .def("__repr__", [](const Config& self) {
        nb::list parts;
        for (const auto [name, value] : set_fields(self))
          parts.append(nb::str("{}={!r}").format(name, value));
        return nb::str("HcclCommConfig({})").format(nb::str(", ").attr("join")(parts));
      });
  type.attr("__hash__") = nb::none();
  for (const Field& field : kFields) {
    type.def_prop_rw(
        field.name, [&field](const Config& self) { return read_field(self, field); },
        [&field](Config& self, nb::handle value) { write_field(self, field, value); }, field.doc);
  }
  module.def(
      "config_init", [](const nb::kwargs& fields) { return make_config(fields); }, "fields"_a,
      "Return an HcclCommConfig with the given fields set (HcclCommConfigInit).\n\n"
      "Raises TypeError for an unknown field, and ValueError for a string that is too long.");
}

}  // namespace hccl4py
