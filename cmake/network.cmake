# Decides EXPERTWAY_WITH_NETWORK. libfabric is loaded at run time, so only its headers are needed here.

if(NOT EXPERTWAY_NETWORK MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "EXPERTWAY_NETWORK is '${EXPERTWAY_NETWORK}'; expected AUTO, ON or OFF")
endif()

set(EXPERTWAY_WITH_NETWORK OFF)
if(EXPERTWAY_NETWORK STREQUAL "OFF")
  return()
endif()

find_path(EXPERTWAY_FABRIC_INCLUDE rdma/fabric.h HINTS ${EXPERTWAY_EXTRA_INCLUDE})
find_path(EXPERTWAY_HWLOC_INCLUDE hwloc.h HINTS ${EXPERTWAY_EXTRA_INCLUDE})
find_library(EXPERTWAY_HWLOC_LIBRARY hwloc)
if(EXPERTWAY_FABRIC_INCLUDE AND EXPERTWAY_HWLOC_INCLUDE AND EXPERTWAY_HWLOC_LIBRARY)
  set(EXPERTWAY_WITH_NETWORK ON)
  return()
endif()

string(CONCAT advice "Exchanges across nodes need libfabric's headers and hwloc. Install libfabric-dev and "
       "libhwloc-dev (Debian, Ubuntu) or libfabric-devel and hwloc-devel (Fedora, RHEL).")
if(EXPERTWAY_NETWORK STREQUAL "ON")
  message(FATAL_ERROR "${advice}")
endif()
message(STATUS "${advice}")
