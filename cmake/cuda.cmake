# Decides EXPERTWAY_WITH_CUDA, and enables the language if so.

set(oldest_cuda 12.5) # The first with cudaGetDriverEntryPointByVersion.
if(NOT EXPERTWAY_CUDA MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "EXPERTWAY_CUDA is '${EXPERTWAY_CUDA}'; expected AUTO, ON or OFF")
endif()

set(EXPERTWAY_WITH_CUDA OFF)
if(EXPERTWAY_CUDA STREQUAL "OFF")
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  # Unlike enable_language, this also looks in /usr/local/cuda.
  find_package(CUDAToolkit ${oldest_cuda} QUIET)
  if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} CACHE FILEPATH "The CUDA compiler")
  elseif(EXPERTWAY_CUDA STREQUAL "ON")
    message(FATAL_ERROR "EXPERTWAY_CUDA is ON, but no CUDA toolkit ${oldest_cuda} or newer was found; set CUDACXX")
  else()
    message(STATUS "No CUDA toolkit ${oldest_cuda} or newer was found; set CUDACXX to nvcc's path if there is one")
    return()
  endif()
endif()

set(chosen_architectures "${CMAKE_CUDA_ARCHITECTURES}$ENV{CUDAARCHS}")
enable_language(CUDA)
find_package(CUDAToolkit ${oldest_cuda} REQUIRED)
set(EXPERTWAY_WITH_CUDA ON)

if(NOT chosen_architectures)
  # The last also leaves PTX, for newer GPUs.
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    set(architectures 80-real 90-real 100)
  else()
    set(architectures 80-real 90)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "CUDA architectures" FORCE)
endif()

set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
if(CMAKE_VERSION VERSION_LESS 3.25.2) # Debian 12's does not know nvcc's flag.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
