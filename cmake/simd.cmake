# Adds the row arithmetic to the library, once for each instruction set. src/cpu/rows.cpp chooses at run time.

function(expertway_row_kernels instruction_set)
  set(target expertway_rows_${instruction_set})
  add_library(${target} OBJECT src/cpu/simd/row_kernels.cpp)
  expertway_internal(${target})
  target_include_directories(${target} PRIVATE include)
  target_compile_definitions(${target} PRIVATE EXPERTWAY_INSTRUCTION_SET=${instruction_set})
  # Optimised even for debugging: a shared inline function that was left out of line could reach an older processor.
  target_compile_options(${target} PRIVATE -O3 ${ARGN})
  target_sources(expertway PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  # The -mno flags hold against a -march in CXXFLAGS.
  expertway_row_kernels(baseline -mno-avx2)
  expertway_row_kernels(avx2 -mavx2 -mfma -mf16c -mno-avx512f)
  expertway_row_kernels(avx512 -mavx512f -mfma)
else()
  expertway_row_kernels(baseline)
endif()
