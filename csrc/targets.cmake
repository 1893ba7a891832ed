# The extension without its CUDA kernels, for the real build and for the emulator's.

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(OpenMP COMPONENTS CXX)
set(PYBIND11_INCLUDE "" CACHE PATH "The folder that holds pybind11/pybind11.h")

# None of these changes a result, unlike fast math. Contraction would, so it is off.
set(NUMGUARD_CXX_FLAGS -Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno -fno-trapping-math -fno-strict-aliasing)

set(CSRC "${CMAKE_CURRENT_LIST_DIR}")
include_directories("${CSRC}")

file(GLOB bindings CONFIGURE_DEPENDS "${CSRC}/bindings/*.cpp")
file(GLOB cpu CONFIGURE_DEPENDS "${CSRC}/cpu/*.cpp")
add_library(host OBJECT ${bindings} ${cpu})
# pybind11's headers take most of the time that a binding needs to compile, so parse them once.
set_target_properties(host PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${bindings} PROPERTIES UNITY_GROUP bindings)
target_include_directories(host SYSTEM PRIVATE "${PYBIND11_INCLUDE}" ${Python_INCLUDE_DIRS})
target_compile_options(host PRIVATE ${NUMGUARD_CXX_FLAGS})
# A job is a few hundred bytes, which `rep stos` and `rep movs` take longer to start on than to move.
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-mstringop-strategy=libcall HAS_STRINGOP_STRATEGY)
target_compile_options(host PRIVATE -fno-plt $<$<BOOL:${HAS_STRINGOP_STRATEGY}>:-mstringop-strategy=libcall>)
target_compile_definitions(host PRIVATE NG_OPENMP=$<BOOL:${OpenMP_CXX_FOUND}>)
if(OpenMP_CXX_FOUND)
  target_link_libraries(host PUBLIC OpenMP::OpenMP_CXX)
endif()

# Compiles the CPU loops once more. Further arguments are compiler flags.
function(numguard_add_isa isa vector_bytes)
  file(GLOB sources CONFIGURE_DEPENDS "${CSRC}/cpu/isa/*.cpp")
  add_library(${isa} OBJECT ${sources})
  target_compile_definitions(${isa} PRIVATE NG_ISA=${isa} NG_VECTOR_BYTES=${vector_bytes})
  target_compile_options(${isa} PRIVATE ${NUMGUARD_CXX_FLAGS} ${ARGN})
  target_sources(host INTERFACE $<TARGET_OBJECTS:${isa}>)
endfunction()

# Links the extension, with any further sources or objects.
function(numguard_add_module name)
  Python_add_library(${name} MODULE WITH_SOABI $<TARGET_OBJECTS:host> ${ARGN})
  target_link_libraries(${name} PRIVATE host)
endfunction()
