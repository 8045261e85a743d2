# The program, the example jobs with their text, and the layers as a CMake package.

include(CMakePackageConfigHelpers)

set(programs switchyard)
if(TARGET switchyard_parquet)
  list(APPEND programs switchyard_parquet)
endif()
# The libraries stay where they are: the prefix may have other versions of its own.
set_target_properties(${programs} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS ${programs} RUNTIME DESTINATION bin LIBRARY DESTINATION bin)

install(DIRECTORY docs "${corpus}" DESTINATION share/switchyard)
install(FILES README.md CHANGELOG.md LICENSE launch/slurm.sbatch DESTINATION share/switchyard)
# The jobs name their text by its whole path, and so run from any folder.
install(CODE "set(configs [[${PROJECT_SOURCE_DIR}/configs]])")
install(CODE [[
  cmake_path(ABSOLUTE_PATH CMAKE_INSTALL_PREFIX NORMALIZE OUTPUT_VARIABLE share)
  cmake_path(APPEND share share/switchyard)
  string(REGEX REPLACE "([\\\"])" "\\\\\\\\\\1" quoted "${share}")
  file(GLOB_RECURSE jobs RELATIVE "${configs}" "${configs}/*.yaml")
  foreach(job IN LISTS jobs)
    file(READ "${configs}/${job}" text)
    string(REGEX REPLACE "build/(corpus/[a-z]+\\.txt)" "\"${quoted}/\\1\"" text "${text}")
    string(REPLACE "build/bin/switchyard" "switchyard" text "${text}")
    file(WRITE "$ENV{DESTDIR}${share}/configs/${job}" "${text}")
  endforeach()]])

get_property(layers GLOBAL PROPERTY SWITCHYARD_LAYERS)
install(DIRECTORY ${layers} DESTINATION include/switchyard FILES_MATCHING PATTERN *.h)
foreach(layer options ${layers})
  set_target_properties(switchyard_${layer} PROPERTIES EXPORT_NAME ${layer})
  install(TARGETS switchyard_${layer} EXPORT switchyard ARCHIVE DESTINATION lib)
endforeach()

set(package lib/cmake/switchyard)
install(EXPORT switchyard NAMESPACE switchyard:: FILE Targets.cmake DESTINATION ${package})
configure_file(cmake/Config.cmake.in switchyardConfig.cmake @ONLY)
write_basic_package_version_file(switchyardConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES "${PROJECT_BINARY_DIR}/switchyardConfig.cmake"
  "${PROJECT_BINARY_DIR}/switchyardConfigVersion.cmake"
  cmake/Cuda.cmake cmake/Dependencies.cmake cmake/LibTorch.cmake cmake/Mpi.cmake
  DESTINATION ${package})
