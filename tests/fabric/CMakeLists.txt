# A stand-in for libfabric, which tests name in EXPERTWAY_LIBFABRIC. See mock_fabric.hpp.
file(GLOB mock_sources CONFIGURE_DEPENDS *.cpp)
add_library(mock_fabric SHARED ${mock_sources})
target_include_directories(mock_fabric PRIVATE ${PROJECT_SOURCE_DIR}/include INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_options(mock_fabric PRIVATE -Wno-missing-field-initializers)
# Its calls of its own functions must not reach a real libfabric that is in the same process.
target_link_options(mock_fabric PRIVATE LINKER:-Bsymbolic)
expertway_internal(mock_fabric)
target_compile_definitions(mock_fabric INTERFACE MOCK_FABRIC_PATH="$<TARGET_FILE:mock_fabric>")
