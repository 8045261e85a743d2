find_package(GTest)
if(NOT GTest_FOUND)
  return()
endif()
if(NOT SWITCHYARD_WITH_MPI)
  set(SWITCHYARD_MPIRUN "")
endif()

add_library(switchyard_basic_support STATIC EXCLUDE_FROM_ALL basic_support.cpp)
target_link_libraries(switchyard_basic_support PUBLIC switchyard::base GTest::gtest GTest::gmock)
switchyard_warnings(switchyard_basic_support)

# These need no LibTorch, so they build without the other layers and start at once.
file(GLOB_RECURSE quick_sources CONFIGURE_DEPENDS base/*.cpp hub/*.cpp)
foreach(file layers_test.cpp quick_main.cpp)
  list(APPEND quick_sources "${CMAKE_CURRENT_SOURCE_DIR}/${file}")
endforeach()
add_executable(switchyard_quick_tests EXCLUDE_FROM_ALL ${quick_sources})
target_link_libraries(switchyard_quick_tests PRIVATE switchyard::hub switchyard_basic_support)
switchyard_warnings(switchyard_quick_tests)
switchyard_batch_sources(switchyard_quick_tests)

# All others but those in cuda/ share one program, since each program would link every layer again.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
file(GLOB_RECURSE stand_in_sources CONFIGURE_DEPENDS cuda/*.cpp)
list(REMOVE_ITEM sources ${quick_sources} ${stand_in_sources}
  "${CMAKE_CURRENT_SOURCE_DIR}/basic_support.cpp")
add_executable(switchyard_tests EXCLUDE_FROM_ALL ${sources})
target_link_libraries(switchyard_tests PRIVATE switchyard::trainer switchyard_basic_support)
target_compile_definitions(switchyard_tests PRIVATE SWITCHYARD_HOST_CXX="${SWITCHYARD_HOST_CXX}")
set_source_files_properties(launch/jobs.cpp PROPERTIES
  COMPILE_DEFINITIONS SWITCHYARD_MPIRUN="${SWITCHYARD_MPIRUN}")
switchyard_cuda_sources(${sources})
switchyard_warnings(switchyard_tests)
switchyard_use_torch(switchyard_tests)
add_custom_target(tests)
add_dependencies(tests switchyard switchyard_quick_tests switchyard_tests switchyard_no_mpi)

# Every suite that is not run on ranks below is found when ctest starts.
function(switchyard_discover_tests program)
  file(GENERATE OUTPUT ${program}.cmake CONTENT "
    set(program [[$<TARGET_FILE:${program}>]])
    set(source_folder [[${PROJECT_SOURCE_DIR}]])
    set(on_ranks [[$<TARGET_PROPERTY:${program},SUITES_ON_RANKS>]])
    include([[${PROJECT_SOURCE_DIR}/cmake/DiscoverTests.cmake]])")
  set_property(DIRECTORY APPEND PROPERTY
    TEST_INCLUDE_FILES "${CMAKE_CURRENT_BINARY_DIR}/${program}.cmake")
endfunction()

function(switchyard_skipped_test name reason)
  add_test(NAME ${name} COMMAND printf ": Skipped\\n${reason}\\n[  SKIPPED ] ${name} (0 ms)\\n")
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION SKIPPED)
endfunction()

switchyard_discover_tests(switchyard_quick_tests)
switchyard_discover_tests(switchyard_tests)
add_subdirectory(cuda)

if(SWITCHYARD_WITH_CUDA)
  set(wrong "${CMAKE_CURRENT_BINARY_DIR}/wrong_nccl")
  file(CONFIGURE OUTPUT "${wrong}/nccl.h" CONTENT "#define NCCL_MAJOR 2\n#define NCCL_MINOR 7\n")
  add_test(NAME Build.RefusesTheHeaderOfAnotherNccl
    COMMAND "${CMAKE_COMMAND}" --fresh -S "${PROJECT_SOURCE_DIR}" -B "${wrong}/build"
            -G "${CMAKE_GENERATOR}" "-DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}"
            "-DCMAKE_CXX_COMPILER=${SWITCHYARD_HOST_CXX}" "-DCMAKE_PREFIX_PATH=${CMAKE_PREFIX_PATH}"
            "-DSWITCHYARD_LIBTORCH=${torch_root}" "-DSWITCHYARD_CUDA_ROOT=${SWITCHYARD_CUDA_ROOT}"
            "-DSWITCHYARD_NCCL_INCLUDE_DIR=${wrong}")
  set_tests_properties(Build.RefusesTheHeaderOfAnotherNccl PROPERTIES
    PASS_REGULAR_EXPRESSION "built with NCCL ${nccl_of_torch}, but.*nccl.h.* 2\\.7,")
endif()

function(switchyard_test_on_ranks suite)
  set_property(TARGET switchyard_tests APPEND PROPERTY SUITES_ON_RANKS "${suite}.*")
  foreach(ranks ${ARGN})
    if(SWITCHYARD_WITH_MPI)
      add_test(NAME ${suite}.On${ranks}
        COMMAND "${SWITCHYARD_MPIRUN}" -n ${ranks} --oversubscribe --bind-to none
                --allow-run-as-root $<TARGET_FILE:switchyard_tests>
                --gtest_color=no --gtest_filter=${suite}.*)
      set_tests_properties(${suite}.On${ranks} PROPERTIES TIMEOUT 900 PROCESSORS 2
        LABELS processes ENVIRONMENT CUDA_VISIBLE_DEVICES=)
    else()
      switchyard_skipped_test(${suite}.On${ranks} "this build has no MPI")
    endif()
  endforeach()
endfunction()

switchyard_test_on_ranks(Ranks 2 4)
switchyard_test_on_ranks(Layouts 2 4 8)
switchyard_test_on_ranks(Deferred 2 4 8)
