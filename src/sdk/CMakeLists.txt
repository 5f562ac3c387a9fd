# A directory laid out like a CANN root. A wheel holds no symlinks, so each link name is a library.
foreach(part forward hccl acl profiler)
  add_library(sdk_${part}_objects OBJECT ${part}.cpp)
  target_link_libraries(sdk_${part}_objects PRIVATE hccl4py_common)
endforeach()

function(add_sdk_library name part)
  add_library(sdk_${name} SHARED)
  target_link_libraries(sdk_${name} PRIVATE sdk_${part}_objects sdk_forward_objects ${CMAKE_DL_LIBS})
  set_target_properties(sdk_${name} PROPERTIES OUTPUT_NAME ${name})
  install(TARGETS sdk_${name} LIBRARY DESTINATION hccl4py/sdk/lib64)
endfunction()

add_sdk_library(hccl hccl)
add_sdk_library(hcomm hccl)
add_sdk_library(ascendcl acl)
add_sdk_library(acl_rt acl)
add_sdk_library(msprofiler profiler)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include DESTINATION hccl4py/sdk)
