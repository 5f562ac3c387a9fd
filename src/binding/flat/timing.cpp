// For `hccl4py bench --call-cost`: the time that calls spend inside the library, which is what they
// would cost a C program. Timing replaces entries of the function table, so other programs pay
// nothing.
#include "flat/flat.h"

namespace hccl4py::flat {
namespace {

thread_local Clock::duration time_inside{};

template <auto Member, class Prototype>
struct Timed;

template <auto Member, class Result, class... Parameters>
struct Timed<Member, Result(Parameters...)> {
  static Result run(Parameters... arguments) {
    const Clock::time_point start = Clock::now();
    const Result result = original(arguments...);
    time_inside += Clock::now() - start;
    return result;
  }

  static void install() {
    auto& function = the_library.*Member;
    if (function.exists() && original == nullptr) original = std::exchange(function.pointer, run);
  }

  static inline Result (*original)(Parameters...) = nullptr;
};

// No other thread may be making calls.
void time_library() {
  library();
#define HCCL4PY_TIME(name, arity) Timed<&Library::name, decltype(::name)>::install();
  HCCL4PY_OPERATOR_CALLS(HCCL4PY_TIME)
#undef HCCL4PY_TIME
}

}  // namespace

void bind_timing(nb::module_& module) {
  module.def("time_library", time_library);
  module.def("seconds_in_library", [] { return Seconds(time_inside).count(); });
}

}  // namespace hccl4py::flat
