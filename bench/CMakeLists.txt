file(GLOB traffic_sources CONFIGURE_DEPENDS traffic/*.cpp)
add_executable(bench_traffic EXCLUDE_FROM_ALL ${traffic_sources} ../tests/gpu/host_device.cpp)
target_link_libraries(bench_traffic PRIVATE switchyard::trainer)
switchyard_warnings(bench_traffic)
switchyard_use_torch(bench_traffic)

# Counts, unlike times, can be tested. `row` matches the table's line for the job.
function(switchyard_test_traffic name row)
  add_test(NAME Traffic.${name} COMMAND bench_traffic ${ARGN}
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
  set_tests_properties(Traffic.${name} PROPERTIES PASS_REGULAR_EXPRESSION "${row}" LABELS processes
    ENVIRONMENT "SWITCHYARD_CACHE=${PROJECT_BINARY_DIR}/cache")
endfunction()
if(TARGET tests)
  add_dependencies(tests bench_traffic)
  set(any "[0-9.]+ . ")
  switchyard_test_traffic(OneH100MovesUnder130GigabytesAndNeverWaits
    "h100_1b . 1 . ${any}1[0-2][0-9]\\.[0-9] . ${any}0 " configs/h100_1b.yaml 1)
  switchyard_test_traffic(EightGpusWaitOnceForEachLayerAndPassAndUseNoHostCollective
    "qwen3_30b_a3b . 8 . ${any}${any}${any}8 . ${any}${any}0 " configs/qwen3_30b_a3b.yaml 8
    --model.config.num_hidden_layers 2)
endif()

find_package(benchmark QUIET)
if(NOT benchmark_FOUND)
  return()
endif()

foreach(name kernels compile)
  add_executable(bench_${name} EXCLUDE_FROM_ALL ${name}.cpp)
  target_link_libraries(bench_${name} PRIVATE switchyard::quantize benchmark::benchmark)
  switchyard_warnings(bench_${name})
  switchyard_use_torch(bench_${name})
endforeach()
