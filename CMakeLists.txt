cmake_minimum_required(VERSION 3.26...4.0)
project(hccl4py LANGUAGES CXX)

option(HCCL4PY_WERROR "Treat warnings as errors" OFF)
option(HCCL4PY_UCX "Build the module that spans machines, if UCX is found" ON)
option(HCCL4PY_TESTS "Build the engine's C++ tests" OFF)
option(HCCL4PY_FUZZERS "Build the fuzz targets (needs Clang)" OFF)
option(HCCL4PY_UNITY "Compile the sources of each target as one unit" ON)
set(HCCL4PY_SANITIZE "" CACHE STRING "A value for -fsanitize=")

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|aarch64)$")
  message(FATAL_ERROR "hccl4py runs on Linux, on x86-64 and aarch64")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Threads REQUIRED)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
include(cmake/nlohmann_json.cmake)

# Most of a file's time goes on its headers, and one unit needs no link-time optimisation. So the
# private names in a target must differ. A file with flags of its own stays a unit by itself.
set(CMAKE_UNITY_BUILD ${HCCL4PY_UNITY})
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

add_library(hccl4py_common INTERFACE)
target_include_directories(hccl4py_common INTERFACE include src/common)
target_link_libraries(hccl4py_common INTERFACE Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(hccl4py_common INTERFACE
  -fno-plt -Wall -Wextra -Wconversion -Wno-sign-conversion $<$<BOOL:${HCCL4PY_WERROR}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # These misfire inside std::string when optimising.
  target_compile_options(hccl4py_common INTERFACE -Wno-restrict -Wno-array-bounds)
endif()
if(HCCL4PY_SANITIZE)
  # ThreadSanitizer ignores fences, which here order only wake-ups and the end of zero-copy reads.
  target_compile_options(hccl4py_common INTERFACE -fsanitize=${HCCL4PY_SANITIZE}
    -fno-sanitize-recover=all $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  target_link_options(hccl4py_common INTERFACE -fsanitize=${HCCL4PY_SANITIZE})
endif()

if(HCCL4PY_FUZZERS)
  target_compile_options(hccl4py_common INTERFACE -fsanitize=fuzzer-no-link)
endif()

add_subdirectory(src/engine)
if(HCCL4PY_UCX)
  add_subdirectory(src/network)
endif()
if(SKBUILD)
  add_subdirectory(src/binding)
  add_subdirectory(src/sdk)
  install(FILES python/hccl4py_startup.pth python/_hccl4py_startup.py DESTINATION .)
endif()
if(HCCL4PY_TESTS OR HCCL4PY_FUZZERS)
  add_subdirectory(tests/cpp)
  # Known to the linter, though only a test builds them.
  add_library(c_programs OBJECT EXCLUDE_FROM_ALL examples/all_reduce.cpp tests/support/doubles/vendor_habits.cpp)
  set_target_properties(c_programs PROPERTIES UNITY_BUILD OFF)
  target_link_libraries(c_programs PRIVATE hccl4py_common)
endif()
