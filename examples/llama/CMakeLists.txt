# A C++ program that runs the products of a Llama block from one generated library.
#
#     cmake -S examples/llama -B build && cmake --build build && build/llama_block
#
# Choose other chips with -DCHIPS="sm_80;sm_90a".
cmake_minimum_required(VERSION 3.18)
project(llama_block LANGUAGES C CXX)

# PATHS is for a checkout. An installed gemmgen is found without it.
find_package(gemmgen REQUIRED PATHS ${CMAKE_CURRENT_SOURCE_DIR}/../../cmake)
set(CHIPS sm_90a CACHE STRING "The chips to build kernels for")

gemmgen_add_library(llama SUITES products.csv ARCH ${CHIPS})

add_executable(llama_block main.cpp)
target_compile_features(llama_block PRIVATE cxx_std_17)
target_link_libraries(llama_block PRIVATE llama CUDA::cuda_driver)
