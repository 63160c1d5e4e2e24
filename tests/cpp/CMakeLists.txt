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
expertway_test(windows_test)
if(NOT EXPERTWAY_SANITIZE STREQUAL "thread") # It has one thread.
  expertway_test(rows_test)
endif()
if(EXPERTWAY_WITH_CUDA)
  expertway_test(gpu_test)
endif()
