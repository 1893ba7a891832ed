# The real bindings, kernels and launch planning, compiled by the host compiler against the
# stand-in for CUDA's header in include/.
cmake_minimum_required(VERSION 3.24)
project(numguard_emulator LANGUAGES CXX)

option(SANITIZE "Build with AddressSanitizer" OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O1")
include(../../csrc/targets.cmake)
target_compile_definitions(host PRIVATE NG_WITH_CUDA NG_GPU_IS_HOST "NG_CUDA_ARCHS=\"emulated\"")
# The portable code, which Arm gets, at the width of AVX-512: so both run on any machine.
numguard_add_isa(baseline 64 -Wno-maybe-uninitialized)

add_library(fibers OBJECT fibers.cpp)
target_include_directories(fibers PRIVATE include)
target_compile_options(fibers PRIVATE -O2)

function(add_kernels name source)
  set_source_files_properties(${source} PROPERTIES LANGUAGE CXX)
  add_library(${name} OBJECT ${source})
  target_include_directories(${name} PRIVATE include)
  target_compile_options(${name} PRIVATE ${NUMGUARD_CXX_FLAGS} -Wno-maybe-uninitialized)
endfunction()

if(SANITIZE)
  file(GLOB instrumented "${CSRC}/cuda/*.cu" "${CSRC}/cpu/isa/*.cpp")
  # This build runs the indexing tests. These files have no part in them, and instrumenting them
  # takes ten minutes, so it waits for NUMGUARD_SANITIZE_ALL=1 in a fresh build folder. They keep the
  # plain build's very flags, so that a compiler cache can serve them.
  if(NOT "$ENV{NUMGUARD_SANITIZE_ALL}")
    list(FILTER instrumented EXCLUDE REGEX "/(cameras|elementwise|fixed|project|rows)\\.c[a-z]+$")
  endif()
  set_source_files_properties(${instrumented} PROPERTIES COMPILE_OPTIONS -fsanitize=address)
  target_compile_options(host PRIVATE -fsanitize=address)
endif()

function(add_emulator name scan)
  # The scan comes first, since the linker keeps the first copy of an inline function.
  numguard_add_module(${name} $<TARGET_OBJECTS:fibers> $<TARGET_OBJECTS:${scan}> $<TARGET_OBJECTS:others>)
  set_target_properties(${name} PROPERTIES OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY ${name})
endfunction()

file(GLOB others CONFIGURE_DEPENDS "${CSRC}/cuda/*.cu")
list(REMOVE_ITEM others "${CSRC}/cuda/scan.cu")
add_kernels(others "${others}")
add_kernels(scan "${CSRC}/cuda/scan.cu")
add_emulator(faithful scan)

# The scan with one bug planted in a header, which the tests must catch.
function(add_mutant name header right wrong)
  file(READ "${CSRC}/${header}" text)
  string(REPLACE "${right}" "${wrong}" changed "${text}")
  if(changed STREQUAL text)
    message(FATAL_ERROR "${header} no longer contains: ${right}")
  endif()
  file(GENERATE OUTPUT "${name}_headers/${header}" CONTENT "${changed}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${CSRC}/${header}")
  add_kernels(${name}_scan "${CSRC}/cuda/scan.cu")
  target_include_directories(${name}_scan BEFORE PRIVATE "${CMAKE_BINARY_DIR}/${name}_headers")
  add_emulator(${name} ${name}_scan)
endfunction()

if(NOT SANITIZE)
  add_emulator(crowded scan)  # with a ledger of its own, for a test to fill
  add_mutant(dropped_barrier cuda/block.h "barrier();  // every warp has written" "")
  add_mutant(short_tail cuda/batch.h "tail + thread * size < bytes" "tail + thread * size < bytes - size")
  add_mutant(misaligned cuda/batch.h "(start) & 15" "(start) & 7")
endif()
