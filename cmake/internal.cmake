# How the project's own code is compiled. None of it reaches users of the installed library.

find_path(EXPERTWAY_FMT_INCLUDE fmt/format.h HINTS ${EXPERTWAY_EXTRA_INCLUDE})
if(NOT EXPERTWAY_FMT_INCLUDE)
  message(FATAL_ERROR "The headers of fmt are missing. Install libfmt-dev (Debian, Ubuntu) or fmt-devel (Fedora, "
                      "RHEL), or set EXPERTWAY_EXTRA_INCLUDE to a folder that holds fmt/format.h.")
endif()
if(NOT EXPERTWAY_SANITIZE MATCHES "^(thread|address)?$")
  message(FATAL_ERROR "EXPERTWAY_SANITIZE is '${EXPERTWAY_SANITIZE}'; expected thread or address")
endif()

function(expertway_internal target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(${target} SYSTEM PRIVATE ${EXPERTWAY_EXTRA_INCLUDE} ${EXPERTWAY_FMT_INCLUDE})
  target_compile_definitions(${target} PRIVATE FMT_HEADER_ONLY)

  # The CPU and the GPU must round alike, so the compiler may not fuse a multiply and an add by itself.
  set(host_flags -ffp-contract=off -Wall -Wextra)
  list(JOIN host_flags "," nvcc_host_flags)
  target_compile_options(
    ${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${host_flags}>"
                      "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xcompiler=${nvcc_host_flags}>")

  if(EXPERTWAY_WITH_CUDA)
    target_compile_definitions(${target} PRIVATE EXPERTWAY_WITH_CUDA)
    target_link_libraries(${target} PRIVATE CUDA::cudart_static)
  endif()
  if(EXPERTWAY_WITH_NETWORK)
    target_compile_definitions(${target} PRIVATE EXPERTWAY_WITH_NETWORK)
    target_include_directories(${target} SYSTEM PRIVATE ${EXPERTWAY_FABRIC_INCLUDE} ${EXPERTWAY_HWLOC_INCLUDE})
    target_link_libraries(${target} PRIVATE ${EXPERTWAY_HWLOC_LIBRARY} ${CMAKE_DL_LIBS})
  endif()
  if(EXPERTWAY_SANITIZE)
    target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${EXPERTWAY_SANITIZE};-g1>")
    target_link_options(${target} PUBLIC -fsanitize=${EXPERTWAY_SANITIZE})
  endif()
endfunction()
