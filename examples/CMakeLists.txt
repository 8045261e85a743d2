# It links the compiler alone: no models, no MPI.
add_executable(own_module EXCLUDE_FROM_ALL own_module.cpp)
target_link_libraries(own_module PRIVATE switchyard::compile)
switchyard_warnings(own_module)
switchyard_use_torch(own_module)

add_executable(own_model EXCLUDE_FROM_ALL own_model.cpp)
target_link_libraries(own_model PRIVATE switchyard::launch)
switchyard_warnings(own_model)
switchyard_use_torch(own_model)

if(TARGET tests)
  add_dependencies(tests own_module own_model)
  add_test(NAME Example.OwnModule COMMAND own_module)
  set_tests_properties(Example.OwnModule PROPERTIES
    ENVIRONMENT "SWITCHYARD_CACHE=${PROJECT_BINARY_DIR}/cache"
    PASS_REGULAR_EXPRESSION "calls: 4, traces: 1, fallbacks: 0")
endif()
