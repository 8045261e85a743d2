cmake_minimum_required(VERSION 3.25)
project(switchyard VERSION 0.1.0 LANGUAGES CXX)

option(SWITCHYARD_WERROR "Treat warnings as errors" OFF)
option(SWITCHYARD_UNITY "Compile several files at a time" ON)
option(SWITCHYARD_SANITIZE "Use the address and undefined-behaviour sanitizers" OFF)
option(SWITCHYARD_DEVELOP "Offer the tests and benchmarks as targets" ${PROJECT_IS_TOP_LEVEL})
set(SWITCHYARD_HOST_CXX "${CMAKE_CXX_COMPILER}" CACHE FILEPATH
  "The compiler that the program runs on the kernels that it generates")

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  endif()
  # -O3 lengthens the build and gains nothing outside kernels/, which asks for it itself.
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
endif()
if(SWITCHYARD_SANITIZE) # Unoptimised, since building takes longer than testing.
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -O0)
  add_link_options(${sanitizers})
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

include(cmake/Dependencies.cmake)
include(cmake/Parquet.cmake)
include(cmake/Layers.cmake)
message(STATUS "LibTorch ${SWITCHYARD_TORCH_VERSION} in ${torch_root}; "
  "CUDA ${SWITCHYARD_WITH_CUDA}; MPI ${SWITCHYARD_WITH_MPI}; NVRTC ${SWITCHYARD_NVRTC}")

switchyard_layer(base NO_TORCH
  LINKS yaml-cpp::yaml-cpp external::icu external::simdjson external::utf8proc external::xxhash)
switchyard_layer(nn USES base)
switchyard_layer(kernels USES base LINKS hwy::hwy external::nvrtc)
switchyard_layer(formats USES base)
switchyard_layer(hub NO_TORCH USES base LINKS external::curl external::crypto)

set_source_files_properties(kernels/cpu/simd_attention.cpp kernels/cpu/simd_conv.cpp
  kernels/cpu/simd_gemm.cpp kernels/cpu/simd_packed.cpp kernels/cpu/simd_panels.cpp
  kernels/cpu/simd_rounding.cpp kernels/cpu/simd_rows.cpp kernels/cpu/simd_streams.cpp
  PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS -O3)
if(SWITCHYARD_NVRTC)
  set_source_files_properties(kernels/gpu/nvrtc.cpp PROPERTIES
    COMPILE_DEFINITIONS SWITCHYARD_NVRTC_PATH="${SWITCHYARD_NVRTC}")
endif()
switchyard_layer(compile USES nn kernels LINKS ${CMAKE_DL_LIBS})
set_source_files_properties(compile/codegen/kernel_cache.cpp PROPERTIES
  COMPILE_DEFINITIONS SWITCHYARD_HOST_CXX="${SWITCHYARD_HOST_CXX}")
switchyard_layer(parallel USES nn kernels LINKS external::mpi)
set_source_files_properties(parallel/backends/gloo_fabric.cpp PROPERTIES
  INCLUDE_DIRECTORIES "${SWITCHYARD_EMPTY_GLOO_HEADERS}")
switchyard_layer(data USES formats LINKS external::pcre2 external::simdjson external::zlib
  external::zstd)
switchyard_layer(models USES parallel compile data hub)
switchyard_layer(quantize USES models)
switchyard_layer(trainer USES quantize)
switchyard_layer(launch USES trainer LINKS external::pmix)
include(cmake/Version.cmake)

add_executable(switchyard launch/main.cpp)
target_link_libraries(switchyard PRIVATE switchyard::launch)
switchyard_warnings(switchyard)

if(PROJECT_IS_TOP_LEVEL)
  include(cmake/Corpus.cmake)
  include(cmake/Install.cmake)
endif()
if(SWITCHYARD_DEVELOP)
  # What a build without MPI uses, for the tests to keep it compiling.
  add_library(switchyard_no_mpi OBJECT EXCLUDE_FROM_ALL
    parallel/backends/no_mpi.cpp launch/launcher/no_pmix.cpp)
  target_link_libraries(switchyard_no_mpi PRIVATE switchyard_options)
  switchyard_warnings(switchyard_no_mpi)
  switchyard_use_torch(switchyard_no_mpi)

  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
  add_subdirectory(examples)
  add_subdirectory(fuzz)
endif()
