cmake_minimum_required(VERSION 3.20)
project(quantopt LANGUAGES NONE)

# Without the kernel the package still installs. It then trains through XLA, and says so once.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler was found: quantopt is built without its CPU kernel.")
  return()
endif()
enable_language(CXX)

# The compiler knows its target better than CMAKE_SYSTEM_PROCESSOR does, on macOS above all.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" IS_X86)
check_cxx_symbol_exists(__aarch64__ "" IS_ARM)
if(WIN32 OR NOT (IS_X86 OR IS_ARM))
  message(WARNING "The CPU kernel needs Linux or macOS on x86-64 or 64-bit ARM: it is left out.")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

if(IS_X86)
  set(isas sse2 avx2 avx512)
else()
  set(isas neon)
endif()
set(flags_avx2 -mavx2 -mfma -mf16c)
set(flags_avx512 ${flags_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)

add_library(kernels STATIC isa.cc)
foreach(isa IN LISTS isas)
  add_library(kernel_${isa} OBJECT kernel.cc)
  target_compile_definitions(kernel_${isa} PRIVATE QUANTOPT_${isa} QUANTOPT_TABLE=rules_${isa})
  # Multiplications fuse only where the source says Fma, so every path rounds alike.
  target_compile_options(kernel_${isa} PRIVATE ${flags_${isa}} -ffp-contract=off)
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:kernel_${isa}>)
endforeach()

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

# A plain library that ctypes loads, so one build serves every version of Python.
add_library(quantopt_cpu MODULE ffi.cc)
set_target_properties(quantopt_cpu PROPERTIES PREFIX lib SUFFIX .so)
target_include_directories(quantopt_cpu SYSTEM PRIVATE "${jaxlib}/include")
target_link_libraries(quantopt_cpu PRIVATE kernels)
install(TARGETS quantopt_cpu LIBRARY DESTINATION quantopt/ops)

# A digest of the sources, by which a checkout refuses a library that was built from others.
file(GLOB sources CONFIGURE_DEPENDS *.cc *.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
foreach(source IN LISTS sources)
  file(SHA256 "${source}" digest)
  string(APPEND digests "${digest}")
endforeach()
string(SHA256 digest "${digests}")
target_compile_definitions(quantopt_cpu PRIVATE "QUANTOPT_SOURCES=\"${digest}\"")
