# The extension module expertway._native.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS python/bindings/*.cpp)
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
target_link_libraries(_native PRIVATE expertway)
expertway_internal(_native)
# Torch loads its own CUDA runtime and fmt into the process; ours must stay private.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)

# Only the wheel asks for this component, and for no other.
install(TARGETS _native LIBRARY DESTINATION expertway COMPONENT python EXCLUDE_FROM_ALL)
