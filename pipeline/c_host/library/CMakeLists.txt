# Builds libNAME.so, with NAME.weights beside it. Use add_subdirectory, and link the target NAME.
cmake_minimum_required(VERSION 3.18)
project(NAME LANGUAGES C)

find_package(Threads REQUIRED)

add_library(NAME SHARED binaries.c call.c load.c products.c program.c replay.c steps.c)
set_target_properties(NAME PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_compile_options(NAME PRIVATE -ffp-contract=off $<$<CONFIG:>:-O2>)
target_include_directories(NAME INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}/include")
target_link_libraries(NAME PRIVATE Threads::Threads ${CMAKE_DL_LIBS} m)
add_custom_command(TARGET NAME POST_BUILD VERBATIM
  COMMAND "${CMAKE_COMMAND}" -E copy_if_different
          "${CMAKE_CURRENT_SOURCE_DIR}/NAME.weights" "$<TARGET_FILE_DIR:NAME>")
