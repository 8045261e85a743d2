# The Parquet reader: a module beside the program, built if Arrow is found. See data/parquet.h.

find_package(Parquet CONFIG QUIET)
if(NOT TARGET Parquet::parquet_shared OR Parquet_VERSION VERSION_LESS 19)
  message(STATUS "Apache Arrow 19 or later was not found, so Parquet files will be refused")
  return()
endif()

add_library(switchyard_parquet MODULE "${PROJECT_SOURCE_DIR}/data/parquet/module.cpp")
target_include_directories(switchyard_parquet PRIVATE "${PROJECT_SOURCE_DIR}")
target_link_libraries(switchyard_parquet PRIVATE Parquet::parquet_shared)
set_target_properties(switchyard_parquet PROPERTIES
  PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
# The function and the program are defined later.
cmake_language(DEFER CALL switchyard_warnings switchyard_parquet)
cmake_language(DEFER CALL add_dependencies switchyard switchyard_parquet)
