file(GLOB_RECURSE data_path CONFIGURE_DEPENDS *.cpp)
file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cpp)
file(GLOB control CONFIGURE_DEPENDS
  chip/*.cpp diagnostics/*.cpp rank_table/*.cpp recovery/*.cpp rehearsal/*.cpp rendezvous/*.cpp
  sockets/*.cpp communicator/creation.cpp communicator/shrink.cpp)
list(FILTER control EXCLUDE REGEX "/(journal|trace).cpp$")  # Every call writes these.
list(FILTER control EXCLUDE REGEX "/(races|kernel_launch).cpp$")  # Every kernel runs these.
list(REMOVE_ITEM data_path ${kernels} ${control})
list(APPEND data_path ../common/layout.cpp)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  list(FILTER kernels EXCLUDE REGEX "kernels/neon")
  set_source_files_properties(kernels/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
  set_source_files_properties(kernels/avx512.cpp PROPERTIES COMPILE_OPTIONS
                              "-mavx512f;-mavx512bw;-mavx512dq")
else()
  list(FILTER kernels EXCLUDE REGEX "kernels/avx")
endif()

# The objects are a target of their own so that the C++ tests and fuzzers can reach inside.
add_library(engine_objects INTERFACE)
target_include_directories(engine_objects INTERFACE .)
target_link_libraries(engine_objects INTERFACE hccl4py_common nlohmann_json::nlohmann_json)
foreach(part data_path control kernels)
  add_library(engine_${part} OBJECT ${${part}})
  target_include_directories(engine_${part} PRIVATE .)
  target_link_libraries(engine_${part} PRIVATE hccl4py_common nlohmann_json::nlohmann_json)
  target_sources(engine_objects INTERFACE $<TARGET_OBJECTS:engine_${part}>)
endforeach()
target_compile_options(engine_control PRIVATE $<$<CONFIG:Release>:-O1>)
target_compile_options(engine_kernels PRIVATE $<$<CONFIG:Release>:-O3>)

add_library(hccl4py_engine SHARED)
target_link_libraries(hccl4py_engine PRIVATE engine_objects)
# The engine's calls to itself must never reach a real HCCL in the same process, and its threads may
# outlive a dlclose.
target_link_options(hccl4py_engine PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map,-Bsymbolic,-z,nodelete")
install(TARGETS hccl4py_engine LIBRARY DESTINATION hccl4py)
