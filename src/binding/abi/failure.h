// The one path from a C code to an HcclError. Nothing here needs the GIL.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "abi/library.h"

namespace hccl4py {

// Becomes an HcclError, or with an acl_code an AclError, on its way to Python.
struct Failure : std::exception {
  Failure(uint32_t code, std::string failed_function, std::string words,
          std::optional<aclError> runtime_code = {}, std::optional<uint32_t> own_rank = {})
      : result(code),
        function(std::move(failed_function)),
        explanation(std::move(words)),
        acl_code(runtime_code),
        rank(own_rank) {}

  const char* what() const noexcept override { return explanation.c_str(); }

  uint32_t result;
  std::string function;
  std::string explanation;
  std::optional<aclError> acl_code;
  std::optional<uint32_t> rank;
  std::optional<std::string> communicator;  // Its name.
  std::vector<uint32_t> job_ranks;          // Of its members, if known.
  std::vector<uint32_t> peers;              // The ranks at fault in the communicator.
  std::vector<int32_t> peer_pids;           // Of the peers that are on this machine.
};

// Takes the library's own words for this thread's last failure.
std::string recent_explanation(const Library& table = the_library);
// The same, with the ranks at fault.
Failure recent_failure(uint32_t result, const char* function, const Library& table = the_library);
// Throws unless `code`, from a function of the_engine, is success.
void check_engine(HcclResult code);
// Each member's rank in the job; empty if the library cannot say.
std::vector<uint32_t> job_ranks_of(HcclComm comm);
// The process ids of those `ranks` that are on this machine, if the library can say.
std::vector<int32_t> local_pids(HcclComm comm, const std::vector<uint32_t>& ranks,
                                const Library& table = the_library);
// None if the library cannot say.
std::optional<std::string> name_of(HcclComm comm);

[[noreturn, gnu::cold]] void throw_code(const char* function, bool exists, HcclResult code,
                                        HcclComm comm);
[[noreturn, gnu::cold]] void throw_code(const char* function, bool exists, aclError code,
                                        HcclComm comm);

// `comm`, if given, must be alive: it is asked for the rank.
template <class Prototype, class Code>
void check(const Function<Prototype>& function, Code code, HcclComm comm = nullptr) {
  if (code != 0) [[unlikely]]
    throw_code(function.name, function.exists(), code, comm);
}

template <class Prototype, class... Arguments>
void call(const Function<Prototype>& function, Arguments... arguments) {
  check(function, function(arguments...));
}

template <class Prototype>
void require(const Function<Prototype>& function) {
  if (!function.exists()) throw_code(function.name, false, HCCL_E_NOT_SUPPORT, nullptr);
}

// The communicator's own failure, if it has one.
std::optional<Failure> failure_of(HcclComm comm);
// For a failed synchronise: returns the communicator's own failure in its place, if there is any.
Failure refine(Failure failure, HcclComm comm);

// Fails on a release that gives the 8-bit floats other numbers.
[[gnu::cold]] void check_float8_numbering();

inline HcclDataType checked(HcclDataType type) {
  if (type >= HCCL_DATA_TYPE_HIF8 && type <= HCCL_DATA_TYPE_FP8E8M0) [[unlikely]]
    check_float8_numbering();
  return type;
}

}  // namespace hccl4py
