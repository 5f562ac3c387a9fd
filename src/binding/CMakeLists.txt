find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS ${sources} ../common/layout.cpp)
target_include_directories(_core PRIVATE .)
target_link_libraries(_core PRIVATE hccl4py_common)
target_compile_definitions(_core PRIVATE HCCL4PY_VERSION="${SKBUILD_PROJECT_VERSION_FULL}")
install(TARGETS _core LIBRARY DESTINATION hccl4py)

# Python cannot load a sanitized module by itself.
if(NOT HCCL4PY_SANITIZE)
  set(enums ${PROJECT_SOURCE_DIR}/python/hccl4py/_enums.py)
  set(stubs ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi ${CMAKE_CURRENT_BINARY_DIR}/types.pyi)
  add_custom_command(OUTPUT ${stubs} DEPENDS _core stub/generate.py stub/declarations.pyi ${enums}
    COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/stub/generate.py $<TARGET_FILE:_core> ${enums})
  add_custom_target(stubs ALL DEPENDS ${stubs})
  install(FILES ${stubs} DESTINATION hccl4py)
endif()
