# fuzz/run links the targets with libFuzzer. Here they are only compiled, with the tests.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(switchyard_fuzz OBJECT EXCLUDE_FROM_ALL ${sources})
target_link_libraries(switchyard_fuzz PRIVATE switchyard::base)
switchyard_warnings(switchyard_fuzz)
if(TARGET tests)
  add_dependencies(tests switchyard_fuzz)
endif()
