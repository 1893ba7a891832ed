# The tests' builds of the extension. Each has the real bindings, kernels and launch planning,
# compiled by the host compiler against emulator/include, and they share all the objects that they can.
cmake_minimum_required(VERSION 3.24)
project(numguard_tests LANGUAGES CXX)

set(SITE_PACKAGES "" CACHE PATH "The folder that holds torch, and NVIDIA's wheels")
set(CMAKE_CXX_FLAGS_RELEASE "-O1")
include(../csrc/targets.cmake)
list(APPEND NUMGUARD_CXX_FLAGS -Wno-maybe-uninitialized)
file(GLOB KERNELS CONFIGURE_DEPENDS "${CSRC}/cuda/*.cu")
set_source_files_properties(${KERNELS} PROPERTIES LANGUAGE CXX)

function(add_host name)
  numguard_add_host(${name})
  target_compile_definitions(${name} PRIVATE NG_WITH_CUDA NG_GPU_IS_HOST "NG_CUDA_ARCHS=\"emulated\"")
  target_compile_options(${name} PRIVATE ${ARGN})
endfunction()

function(add_emulated name sources)
  add_library(${name} OBJECT ${sources})
  target_include_directories(${name} PRIVATE emulator/include)
  target_compile_options(${name} PRIVATE ${NUMGUARD_CXX_FLAGS} ${ARGN})
endfunction()

function(add_extension name)
  numguard_add_module(${name} ${ARGN})
  set_target_properties(${name} PROPERTIES OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY ${name})
endfunction()

# The sources that take an index, and the others.
function(split sources indexing arithmetic)
  set(pattern "/(cameras|elementwise|fixed|project|rows|rows_bfloat16|small_matrices)\\.c[a-z]+$")
  set(rest ${sources})
  list(FILTER sources EXCLUDE REGEX "${pattern}")
  list(FILTER rest INCLUDE REGEX "${pattern}")
  set(${indexing} ${sources} PARENT_SCOPE)
  set(${arithmetic} ${rest} PARENT_SCOPE)
endfunction()

# The emulator.
split("${KERNELS}" indexing arithmetic)
set(scan "${CSRC}/cuda/scan.cu")
list(REMOVE_ITEM indexing "${scan}")
add_host(host)
# Without SSE2's intrinsics, these are the loops that Arm gets. Arm can compare 64-bit lanes, and
# GCC 12 may crash where it cannot.
check_cxx_compiler_flag(-msse4.2 HAS_SSE4)
numguard_add_loops(baseline "${CPU_LOOPS}" baseline 16 -U__SSE2__ $<$<BOOL:${HAS_SSE4}>:-msse4.2>)
add_emulated(fibers emulator/fibers.cpp -O2)
add_emulated(runtime emulator/runtime.cpp)
add_emulated(scan "${scan}")
add_emulated(indexing "${indexing}")
add_emulated(arithmetic "${arithmetic}")
set(common host fibers indexing arithmetic)
add_extension(faithful scan ${common} baseline runtime)
add_extension(crowded scan ${common} baseline runtime)  # with a ledger of its own, for a test to fill
add_extension(portable scan ${common} baseline runtime)  # never told to emulate
add_custom_target(emulator DEPENDS faithful crowded portable)

# The scan with one bug planted in a header, which the tests must catch.
function(add_mutant name header right wrong)
  file(READ "${CSRC}/${header}" text)
  string(REPLACE "${right}" "${wrong}" changed "${text}")
  if(changed STREQUAL text)
    message(FATAL_ERROR "${header} no longer contains: ${right}")
  endif()
  file(GENERATE OUTPUT "${name}_headers/${header}" CONTENT "${changed}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${CSRC}/${header}")
  add_emulated(${name}_scan "${scan}")
  target_include_directories(${name}_scan BEFORE PRIVATE "${CMAKE_BINARY_DIR}/${name}_headers")
  # The scan comes first, since the linker keeps the first copy of an inline function.
  add_extension(${name} ${name}_scan ${common} baseline runtime)
  add_dependencies(emulator ${name})
endfunction()

add_mutant(dropped_barrier cuda/block.h "barrier();  // every warp has written" "")
add_mutant(short_tail cuda/batch.h "tail + thread * size < bytes" "tail + thread * size < bytes - size")
add_mutant(misaligned cuda/batch.h "(start) & 15" "(start) & 7")

# The portable code at the width of AVX-512, which any machine can run.
split("${CPU_LOOPS}" indexing_loops arithmetic_loops)
numguard_add_loops(wide_indexing "${indexing_loops}" baseline 64)
numguard_add_loops(wide_arithmetic "${arithmetic_loops}" baseline 64)
add_extension(wide scan ${common} wide_indexing wide_arithmetic runtime)

# Both with AddressSanitizer, for the indexing tests. Instrumenting the arithmetic too takes ten minutes.
set(asan -fsanitize=address)
# Marking the scope of its many inlined packs takes four fifths of the time that it needs to compile.
set_source_files_properties("${CSRC}/cpu/isa/sample.cpp" PROPERTIES COMPILE_OPTIONS -fno-sanitize-address-use-after-scope)
add_host(sanitized_host ${asan})
add_emulated(sanitized_indexing "${scan};${indexing}" ${asan})
numguard_add_loops(sanitized_loops "${indexing_loops}" baseline 64 ${asan})
set(rest arithmetic wide_arithmetic)
if("$ENV{NUMGUARD_SANITIZE_ALL}")
  add_emulated(sanitized_arithmetic "${arithmetic}" ${asan})
  numguard_add_loops(sanitized_wide_arithmetic "${arithmetic_loops}" baseline 64 ${asan})
  list(TRANSFORM rest PREPEND sanitized_)
endif()
foreach(name faithful wide)
  add_extension(sanitized_${name} sanitized_host sanitized_indexing sanitized_loops ${rest} fibers runtime)
endforeach()
add_custom_target(sanitized DEPENDS sanitized_faithful sanitized_wide)

# The mock GPU. Its runtime has the driver's name, so that torch finds the driver's few functions too.
set(cuda_headers "${SITE_PACKAGES}/nvidia/cu13/include" "${SITE_PACKAGES}/triton/backends/nvidia/include")
add_library(mock_runtime SHARED mock_gpu/runtime.cpp)
set_target_properties(mock_runtime PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY mocked
                      CXX_VISIBILITY_PRESET default)
target_include_directories(mock_runtime SYSTEM PRIVATE ${cuda_headers})

add_library(mock_ops MODULE mock_gpu/ops.cpp)
set_target_properties(mock_ops PROPERTIES CXX_STANDARD 20 CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY mocked)
target_include_directories(mock_ops SYSTEM PRIVATE "${SITE_PACKAGES}/torch/include" ${cuda_headers})
target_link_directories(mock_ops PRIVATE "${SITE_PACKAGES}/torch/lib")
target_link_libraries(mock_ops PRIVATE c10 c10_cuda torch_cpu)

add_emulated(launches mock_gpu/launches.cpp)
add_extension(mocked scan ${common} baseline launches)
add_custom_target(mock_gpu DEPENDS mocked mock_runtime mock_ops)
