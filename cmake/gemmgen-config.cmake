# What find_package(gemmgen) reads. pip installs it beside the gemmgen command, where CMake looks by itself.
#
#   gemmgen_add_library(NAME [SCHEDULES file...] [SUITES file...] [ARCH chip...] [OPTIONS option...])
#
# makes a static library NAME with the header NAME.h, and builds it again whenever one of the files changes.
if(CMAKE_VERSION VERSION_LESS 3.18)
  message(FATAL_ERROR "gemmgen_add_library needs CMake 3.18 or later")
endif()

include(CMakeFindDependencyMacro)
if(NOT TARGET CUDA::cuda_driver)
  find_dependency(CUDAToolkit 12)
endif()
if(NOT TARGET CUDA::cuda_driver)
  message(FATAL_ERROR "gemmgen found a CUDA toolkit, but neither libcuda.so nor its stub. "
                      "Name one with -DCUDA_cuda_driver_LIBRARY=/path/to/libcuda.so")
endif()
if(NOT GEMMGEN)  # which may be set to a list, such as /path/to/python;-m;gemmgen
  find_program(GEMMGEN gemmgen HINTS "${CMAKE_CURRENT_LIST_DIR}/../../../bin" REQUIRED)
endif()

function(gemmgen_add_library name)
  cmake_parse_arguments(PARSE_ARGV 1 given "" "" "SCHEDULES;SUITES;ARCH;OPTIONS")
  if(given_UNPARSED_ARGUMENTS OR NOT (given_SCHEDULES OR given_SUITES))
    message(FATAL_ERROR "gemmgen_add_library(${name}) needs SCHEDULES or SUITES before its files")
  endif()
  if(NOT CMAKE_C_COMPILER_LOADED)
    message(FATAL_ERROR "gemmgen_add_library(${name}) needs C among the project's LANGUAGES")
  endif()

  set(arguments ${given_OPTIONS})
  set(files)
  foreach(kind SCHEDULES SUITES)
    foreach(source IN LISTS given_${kind})
      if(source MATCHES "[./]")  # a bare name is that of a shipped schedule or suite
        get_filename_component(source "${source}" ABSOLUTE)
        list(APPEND files "${source}")
      endif()
      if(kind STREQUAL "SUITES")
        list(APPEND arguments --suite)
      endif()
      list(APPEND arguments "${source}")
    endforeach()
  endforeach()
  if(given_ARCH)
    list(JOIN given_ARCH "," chips)
    list(APPEND arguments --arch "${chips}")
  endif()

  set(parent "${CMAKE_CURRENT_BINARY_DIR}/generated")
  string(REPLACE "-" "_" stem "${name}")  # as gemmgen does with a name
  add_custom_command(
    OUTPUT "${parent}/${stem}/${stem}.c" "${parent}/${stem}/${stem}.h"
    COMMAND ${GEMMGEN} build ${arguments} --library ${name} -o "${parent}"
    DEPENDS ${files}
    COMMENT "Generating the kernels of ${name}"
    VERBATIM)
  add_library(${name} STATIC "${parent}/${stem}/${stem}.c")
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_features(${name} PRIVATE c_std_99)
  target_include_directories(${name} PUBLIC "${parent}/${stem}")
  target_link_libraries(${name} PRIVATE CUDA::cuda_driver)
endfunction()
