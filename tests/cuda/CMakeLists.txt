# The tests that run LibTorch's CUDA host code over a stand-in for NVIDIA's libraries. They have a
# program of their own, so that no other test, and nothing that is installed, can meet the stand-in.
# The targets exist in every build, for clang-tidy's sake.

file(GLOB sources CONFIGURE_DEPENDS stand_in/*.cpp)
add_library(switchyard_stand_in SHARED EXCLUDE_FROM_ALL ${sources})
set_target_properties(switchyard_stand_in PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
target_link_libraries(switchyard_stand_in PRIVATE switchyard_options ${CMAKE_DL_LIBS})
switchyard_warnings(switchyard_stand_in)
switchyard_batch_sources(switchyard_stand_in)
if(SWITCHYARD_SANITIZE) # Its callers declare NVIDIA's enums and handles as plain C types.
  target_compile_options(switchyard_stand_in PRIVATE -fno-sanitize=function)
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(switchyard_stand_in_tests EXCLUDE_FROM_ALL ${sources} ../support.cpp
  ../launch/jobs.cpp)
# The stand-in comes first, so that the loader finds its functions before NVIDIA's.
target_link_libraries(switchyard_stand_in_tests PRIVATE
  switchyard_stand_in switchyard::launch switchyard_basic_support)
set_source_files_properties(../launch/jobs.cpp PROPERTIES
  COMPILE_DEFINITIONS SWITCHYARD_MPIRUN="${SWITCHYARD_MPIRUN}")
switchyard_warnings(switchyard_stand_in_tests)
switchyard_use_torch(switchyard_stand_in_tests)

if(NOT SWITCHYARD_WITH_CUDA)
  return()
endif()
# Elsewhere NVIDIA's libraries may have other entry points, or be linked into LibTorch.
if(NOT cudart_LIBRARY MATCHES "\\.13$" OR NOT EXISTS "${wheels}/cudnn/include/cudnn.h")
  switchyard_skipped_test(cuda/stand_in "the stand-in needs a PyTorch wheel for CUDA 13")
  return()
endif()
foreach(target switchyard_stand_in switchyard_stand_in_tests)
  target_compile_options(${target} PRIVATE ${SWITCHYARD_CUDA_FLAGS})
endforeach()
target_include_directories(switchyard_stand_in SYSTEM PRIVATE "${wheels}/cudnn/include")
target_link_libraries(switchyard_stand_in PRIVATE "${wheels}/cu13/lib/libcublasLt.so.13")
add_dependencies(tests switchyard_stand_in_tests)
switchyard_discover_tests(switchyard_stand_in_tests)
