cmake_minimum_required(VERSION 3.24)
project(numguard LANGUAGES CXX)

set(NUMGUARD_NVCC "" CACHE FILEPATH "nvcc, or empty for a build without CUDA")
set(NUMGUARD_CUDA_ARCHS "75;80;90;100;120" CACHE STRING "GPU architectures to compile for")

include(csrc/targets.cmake)
numguard_add_host(host)
numguard_add_loops(baseline "${CPU_LOOPS}" baseline 16)
numguard_add_module(_C host baseline)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mbmi2 -mpopcnt)
  numguard_add_loops(avx2 "${CPU_LOOPS}" avx2 32 ${avx2})
  numguard_add_loops(avx512 "${CPU_LOOPS}" avx512 64 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  target_link_libraries(_C PRIVATE avx2 avx512)
  target_compile_definitions(host PRIVATE NG_X86_ISAS)
endif()

if(NUMGUARD_NVCC)
  set(CMAKE_CUDA_COMPILER "${NUMGUARD_NVCC}")
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  enable_language(CUDA)
  list(SORT NUMGUARD_CUDA_ARCHS COMPARE NATURAL)
  list(GET NUMGUARD_CUDA_ARCHS 0 oldest)
  list(TRANSFORM NUMGUARD_CUDA_ARCHS PREPEND "sm_" OUTPUT_VARIABLE codes)
  list(APPEND codes "compute_${oldest}")

  file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
  add_library(cuda_kernels OBJECT ${cuda_sources})
  # No fused multiply-add, so that formulas round as torch's separate ops do.
  target_compile_options(cuda_kernels PRIVATE --fmad=false -Xfatbin=-compress-all -Xcompiler=-fno-strict-aliasing)
  # The slow front end runs once for the oldest architecture, and again only from one on which a
  # file has use for a newer instruction: to round to bfloat16 (80).
  # Each PTX is assembled for the architectures that it serves, and the last is kept for newer GPUs.
  set(newer_elementwise 80)
  set(newer_rows_bfloat16 80)
  foreach(source IN LISTS cuda_sources)
    get_filename_component(stem "${source}" NAME_WE)
    set(ptx ${oldest})
    foreach(arch IN LISTS NUMGUARD_CUDA_ARCHS)
      if(DEFINED newer_${stem} AND ptx LESS newer_${stem} AND arch GREATER_EQUAL newer_${stem})
        set(ptx ${arch})
      endif()
      set_property(SOURCE "${source}" APPEND PROPERTY COMPILE_OPTIONS "-gencode=arch=compute_${ptx},code=sm_${arch}")
    endforeach()
    set_property(SOURCE "${source}" APPEND PROPERTY COMPILE_OPTIONS "-gencode=arch=compute_${ptx},code=compute_${ptx}")
  endforeach()
  set_target_properties(cuda_kernels PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)

  list(JOIN codes " " described)
  target_sources(_C PRIVATE $<TARGET_OBJECTS:cuda_kernels>)
  target_compile_definitions(host PRIVATE NG_WITH_CUDA "NG_CUDA_ARCHS=\"${described}\""
                             "NG_CUDA_VERSION=\"${CMAKE_CUDA_COMPILER_VERSION}\"")
  # The runtime is static and private, so it cannot clash with the one that torch loads.
  set_target_properties(_C PROPERTIES CUDA_RUNTIME_LIBRARY Static)
  target_link_options(_C PRIVATE "LINKER:--exclude-libs,ALL")
else()
  target_compile_definitions(host PRIVATE "NG_CUDA_ARCHS=\"\"")
endif()
