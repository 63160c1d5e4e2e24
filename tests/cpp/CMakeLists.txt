find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support_sources})
target_link_libraries(test_support PUBLIC expertway GTest::gtest)
# Options are written as designated initialisers, which leave most fields at their defaults.
target_compile_options(test_support PUBLIC -Wno-missing-field-initializers)
expertway_internal(test_support)

function(expertway_test name)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE test_support GTest::gtest_main)
  expertway_internal(${name})
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 300)
endfunction()

expertway_test(round_trip_test)
expertway_test(topology_test)
if(NOT EXPERTWAY_SANITIZE STREQUAL "address") # It would have to be told about the fibers' stacks.
  expertway_test(block_test)
  target_sources(block_test PRIVATE block/expert_map_test.cpp block/masking_test.cpp block/signals_test.cpp
                                    block/backend.cpp block/scheduler.cpp)
  # Without optimisation, a chain of return addresses stands for exactly one place in the source.
  set_source_files_properties(block/backend.cpp PROPERTIES COMPILE_OPTIONS "-O0;-fno-omit-frame-pointer")
  # ThreadSanitizer is to see the protocol's accesses, and only the order that a GPU promises.
  set_source_files_properties(
    block/scheduler.cpp PROPERTIES COMPILE_OPTIONS "-fno-sanitize=thread;-fno-omit-frame-pointer"
                                   COMPILE_DEFINITIONS "THREAD_SANITIZER=$<STREQUAL:${EXPERTWAY_SANITIZE},thread>")
endif()
expertway_test(windows_test)
if(NOT EXPERTWAY_SANITIZE STREQUAL "thread") # It has one thread.
  expertway_test(rows_test)
endif()
if(EXPERTWAY_WITH_NETWORK)
  file(GLOB network_tests CONFIGURE_DEPENDS net_*_test.cpp)
  foreach(file ${network_tests})
    cmake_path(GET file STEM name)
    expertway_test(${name})
  endforeach()
  add_subdirectory(../fabric ${PROJECT_BINARY_DIR}/tests/fabric)
  target_link_libraries(net_ordering_test PRIVATE mock_fabric)
  add_subdirectory(../fuzz ${PROJECT_BINARY_DIR}/tests/fuzz)
endif()
if(EXPERTWAY_WITH_CUDA)
  expertway_test(gpu_test)
endif()
