# Stands in for CMake's own module, which needs nvcc. The tests say where cuda.h and the driver are.
add_library(CUDA::cuda_driver SHARED IMPORTED)
set_target_properties(CUDA::cuda_driver PROPERTIES
  IMPORTED_LOCATION "${DRIVER}" INTERFACE_INCLUDE_DIRECTORIES "${DRIVER_INCLUDE}")
set(CUDAToolkit_FOUND TRUE)
