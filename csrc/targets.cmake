# The extension without its CUDA kernels, for the real build and for the tests'.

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
file(GLOB CPU_LOOPS CONFIGURE_DEPENDS "${CSRC}/cpu/isa/*.cpp")

include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-mstringop-strategy=libcall HAS_STRINGOP_STRATEGY)

# Compiles the bindings, and the CPU's code that is the same for every instruction set.
function(numguard_add_host name)
  file(GLOB bindings CONFIGURE_DEPENDS "${CSRC}/bindings/*.cpp")
  file(GLOB cpu CONFIGURE_DEPENDS "${CSRC}/cpu/*.cpp")
  add_library(${name} OBJECT ${bindings} ${cpu})
  # pybind11's headers take most of the time that a binding needs to compile, so parse them once.
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  set_source_files_properties(${bindings} PROPERTIES UNITY_GROUP bindings)
  target_include_directories(${name} SYSTEM PRIVATE "${PYBIND11_INCLUDE}" ${Python_INCLUDE_DIRS})
  target_compile_options(${name} PRIVATE ${NUMGUARD_CXX_FLAGS})
  # A job is a few hundred bytes, which `rep stos` and `rep movs` take longer to start on than to move.
  target_compile_options(${name} PRIVATE -fno-plt $<$<BOOL:${HAS_STRINGOP_STRATEGY}>:-mstringop-strategy=libcall>)
  target_compile_definitions(${name} PRIVATE NG_OPENMP=$<BOOL:${OpenMP_CXX_FOUND}>)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${name} PUBLIC OpenMP::OpenMP_CXX)
  endif()
endfunction()

# Compiles these of the CPU's loops for one instruction set. Further arguments are compiler flags.
function(numguard_add_loops name sources isa vector_bytes)
  add_library(${name} OBJECT ${sources})
  target_compile_definitions(${name} PRIVATE NG_ISA=${isa} NG_VECTOR_BYTES=${vector_bytes})
  target_compile_options(${name} PRIVATE ${NUMGUARD_CXX_FLAGS} ${ARGN})
endfunction()

# Links the extension from the object libraries that follow its name.
function(numguard_add_module name)
  Python_add_library(${name} MODULE WITH_SOABI)
  target_link_libraries(${name} PRIVATE ${ARGN})
endfunction()
