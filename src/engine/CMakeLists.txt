# The objects are a target of their own so that the C++ tests and fuzzers can reach inside.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  list(FILTER sources EXCLUDE REGEX "kernels/neon")
  set_source_files_properties(kernels/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
  set_source_files_properties(kernels/avx512.cpp PROPERTIES COMPILE_OPTIONS
                              "-mavx512f;-mavx512bw;-mavx512dq")
else()
  list(FILTER sources EXCLUDE REGEX "kernels/avx")
endif()

add_library(engine_objects OBJECT ${sources})
target_include_directories(engine_objects PUBLIC .)
target_link_libraries(engine_objects PUBLIC hccl4py_common nlohmann_json::nlohmann_json)

# Most of the time goes on the standard headers. The files with flags of their own cannot share them.
if(HCCL4PY_PRECOMPILE)
  target_precompile_headers(engine_objects PRIVATE <algorithm> <atomic> <chrono> <condition_variable>
    <deque> <functional> <map> <memory> <mutex> <optional> <set> <span> <sstream> <thread> <vector>)
  set_source_files_properties(kernels/avx2.cpp kernels/avx512.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
endif()

add_library(hccl4py_engine SHARED)
target_link_libraries(hccl4py_engine PRIVATE engine_objects)
# Its calls to itself must never reach a real HCCL in the same process, and its threads may
# outlive a dlclose.
target_link_options(hccl4py_engine PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map,-Bsymbolic,-z,nodelete")
install(TARGETS hccl4py_engine LIBRARY DESTINATION hccl4py)

if(HCCL4PY_IPO)
  set_target_properties(engine_objects hccl4py_engine PROPERTIES INTERPROCEDURAL_OPTIMIZATION ON)
endif()
