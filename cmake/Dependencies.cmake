# The libraries that Switchyard links, each as an imported target.

find_package(fmt REQUIRED)
find_package(hwy REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(yaml-cpp REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

function(switchyard_find_library target header library)
  find_path(${target}_INCLUDE_DIR ${header} ${ARGN} REQUIRED)
  find_library(${target}_LIBRARY ${library} ${ARGN} REQUIRED)
  add_library(external::${target} UNKNOWN IMPORTED)
  set_target_properties(external::${target} PROPERTIES
    IMPORTED_LOCATION "${${target}_LIBRARY}"
    INTERFACE_INCLUDE_DIRECTORIES "${${target}_INCLUDE_DIR}")
endfunction()

switchyard_find_library(pcre2 pcre2.h pcre2-8)
switchyard_find_library(utf8proc utf8proc.h utf8proc)
switchyard_find_library(xxhash xxhash.h xxhash)

# Only MPI's C interface is used. FindMPI would ask the wrapper compiler, which in a conda
# environment works only once the environment is activated.
switchyard_find_library(mpi mpi.h mpi PATH_SUFFIXES openmpi openmpi/include openmpi/lib)
target_compile_definitions(external::mpi INTERFACE OMPI_SKIP_MPICXX)
find_program(SWITCHYARD_MPIRUN mpirun REQUIRED)
# The library through which Open MPI's ranks talk to their launcher. launch/pmix.h declares it.
cmake_path(GET mpi_LIBRARY PARENT_PATH mpi_folder)
find_library(pmix_LIBRARY NAMES pmix libpmix.so.2 NAMES_PER_DIR HINTS "${mpi_folder}" REQUIRED)

# LibTorch, from a conda environment, an unpacked archive or a wheel's torch/ folder.
set(SWITCHYARD_LIBTORCH "" CACHE PATH "A LibTorch folder, with include/ and lib/")
if(SWITCHYARD_LIBTORCH)
  set(torch_search PATHS "${SWITCHYARD_LIBTORCH}" PATH_SUFFIXES include lib NO_DEFAULT_PATH)
endif()
switchyard_find_library(c10 c10/core/TensorImpl.h c10 ${torch_search})
switchyard_find_library(torch ATen/ATen.h torch_cpu ${torch_search})
target_link_libraries(external::torch INTERFACE external::c10 OpenMP::OpenMP_CXX)
target_include_directories(external::torch SYSTEM INTERFACE
  "${torch_INCLUDE_DIR}/torch/csrc/api/include")

# LibTorch's ProcessGroupGloo.hpp includes these, and does not ship them. parallel/gloo_fabric.cpp
# declares the little that it needs of them.
set(SWITCHYARD_EMPTY_GLOO_HEADERS "${PROJECT_BINARY_DIR}/empty_gloo")
foreach(header algorithm common/error context rendezvous/store transport/device)
  file(CONFIGURE OUTPUT "${SWITCHYARD_EMPTY_GLOO_HEADERS}/gloo/${header}.h" CONTENT "")
endforeach()
