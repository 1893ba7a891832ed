cmake_minimum_required(VERSION 3.24)
project(numguard LANGUAGES CXX)

set(NUMGUARD_NVCC "" CACHE FILEPATH "nvcc, or empty for a build without CUDA")
set(NUMGUARD_CUDA_ARCHS "75;80;90" CACHE STRING "GPU architectures to compile for")

include(csrc/targets.cmake)
numguard_add_module(_C)

numguard_add_isa(baseline 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mbmi2 -mpopcnt)
  numguard_add_isa(avx2 32 ${avx2})
  numguard_add_isa(avx512 64 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  target_compile_definitions(host PRIVATE NG_X86_ISAS)
endif()

if(NUMGUARD_NVCC)
  set(CMAKE_CUDA_COMPILER "${NUMGUARD_NVCC}")
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  enable_language(CUDA)
  # No kernel needs a newer architecture's instructions. So the slow front end runs once, for the
  # oldest, and its PTX is both assembled for each architecture and kept for any newer GPU.
  list(SORT NUMGUARD_CUDA_ARCHS COMPARE NATURAL)
  list(GET NUMGUARD_CUDA_ARCHS 0 oldest)
  list(TRANSFORM NUMGUARD_CUDA_ARCHS PREPEND "sm_" OUTPUT_VARIABLE codes)
  list(APPEND codes "compute_${oldest}")

  file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
  add_library(cuda_kernels OBJECT ${cuda_sources})
  # No fused multiply-add, so that formulas round as torch's separate ops do.
  target_compile_options(cuda_kernels PRIVATE --fmad=false -Xfatbin=-compress-all -Xcompiler=-fno-strict-aliasing)
  foreach(code IN LISTS codes)
    target_compile_options(cuda_kernels PRIVATE "-gencode=arch=compute_${oldest},code=${code}")
  endforeach()
  set_target_properties(cuda_kernels PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)

  list(JOIN codes " " described)
  target_sources(_C PRIVATE $<TARGET_OBJECTS:cuda_kernels>)
  target_compile_definitions(host PRIVATE NG_WITH_CUDA "NG_CUDA_ARCHS=\"${described}\"")
  # The runtime is static and private, so it cannot clash with the one that torch loads.
  set_target_properties(_C PROPERTIES CUDA_RUNTIME_LIBRARY Static)
  target_link_options(_C PRIVATE "LINKER:--exclude-libs,ALL")
else()
  target_compile_definitions(host PRIVATE "NG_CUDA_ARCHS=\"\"")
endif()
