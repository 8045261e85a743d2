find_package(GTest)
if(NOT GTest_FOUND)
  return()
endif()
include(GoogleTest)

# One binary: linking against LibTorch is slow.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(switchyard_tests EXCLUDE_FROM_ALL ${sources})
target_link_libraries(switchyard_tests PRIVATE switchyard::trainer GTest::gtest GTest::gmock)
target_compile_definitions(switchyard_tests PRIVATE SWITCHYARD_HOST_CXX="${CMAKE_CXX_COMPILER}")
switchyard_warnings(switchyard_tests)
switchyard_use_torch(switchyard_tests)
add_custom_target(tests DEPENDS switchyard switchyard_tests)

# Tests run from the source folder, and find the program beside their own.
gtest_discover_tests(switchyard_tests
  TEST_FILTER -Ranks.*:Layouts.*
  DISCOVERY_MODE PRE_TEST
  DISCOVERY_TIMEOUT 60
  NO_PRETTY_VALUES
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  PROPERTIES TIMEOUT 300 ENVIRONMENT "SWITCHYARD_MPIRUN=${SWITCHYARD_MPIRUN}")

function(switchyard_test_on_ranks suite)
  foreach(ranks ${ARGN})
    add_test(NAME ${suite}.On${ranks}
      COMMAND "${SWITCHYARD_MPIRUN}" -n ${ranks} --oversubscribe --bind-to none --allow-run-as-root
              $<TARGET_FILE:switchyard_tests> --gtest_filter=${suite}.*)
    set_tests_properties(${suite}.On${ranks} PROPERTIES TIMEOUT 900 PROCESSORS 2)
  endforeach()
endfunction()

switchyard_test_on_ranks(Ranks 2 4)
switchyard_test_on_ranks(Layouts 2 4 8)
