cmake_minimum_required(VERSION 3.18)
project(deploy LANGUAGES C CXX)

set(PROGRAM "" CACHE PATH "The folder that export.py wrote")
if(NOT EXISTS "${PROGRAM}/program.c")
  message(FATAL_ERROR "Run export.py, and pass its folder as -DPROGRAM=folder")
endif()
add_subdirectory("${PROGRAM}" mlp)

# The library needs no toolkit. This program uses the CUDA runtime for its own memory and stream.
find_package(CUDAToolkit REQUIRED)

add_executable(run_mlp main.cpp)
target_compile_features(run_mlp PRIVATE cxx_std_17)
target_link_libraries(run_mlp PRIVATE mlp CUDA::cudart_static)
