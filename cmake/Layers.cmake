add_library(switchyard_options INTERFACE)
target_include_directories(switchyard_options INTERFACE "${PROJECT_SOURCE_DIR}")
target_compile_features(switchyard_options INTERFACE cxx_std_20)
target_link_libraries(switchyard_options INTERFACE fmt::fmt nlohmann_json::nlohmann_json)

function(switchyard_warnings target)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers
    $<$<BOOL:${SWITCHYARD_WERROR}>:-Werror>)
endfunction()

# Parsing ATen takes 7 of a file's 10 seconds, so every target shares one precompiled header.
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/pch.cpp" CONTENT "")
add_library(switchyard_pch OBJECT "${PROJECT_BINARY_DIR}/pch.cpp")
target_link_libraries(switchyard_pch PRIVATE switchyard_options external::torch)
switchyard_warnings(switchyard_pch)
target_precompile_headers(switchyard_pch PRIVATE
  <ATen/ATen.h> <torch/library.h> <torch/csrc/autograd/custom_function.h>
  <filesystem> <fmt/format.h> <fmt/ranges.h> <nlohmann/json.hpp>)

function(switchyard_use_torch target)
  target_link_libraries(${target} PUBLIC external::torch)
  target_precompile_headers(${target} REUSE_FROM switchyard_pch)
endfunction()

# switchyard_layer(NAME [NO_TORCH] [USES layer...] [LINKS library...])
# Makes switchyard::NAME from every source file in NAME/.
function(switchyard_layer name)
  cmake_parse_arguments(arg "NO_TORCH" "" "USES;LINKS" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/${name}/*.cpp")
  add_library(switchyard_${name} STATIC ${sources})
  add_library(switchyard::${name} ALIAS switchyard_${name})
  list(TRANSFORM arg_USES PREPEND switchyard::)
  target_link_libraries(switchyard_${name} PUBLIC switchyard_options ${arg_USES} ${arg_LINKS})
  switchyard_warnings(switchyard_${name})
  if(NOT arg_NO_TORCH)
    switchyard_use_torch(switchyard_${name})
  endif()
endfunction()
