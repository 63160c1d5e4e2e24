# The library, its headers and the files for find_package(expertway).

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/expertway)

install(TARGETS expertway EXPORT expertway-targets)
install(DIRECTORY include/expertway TYPE INCLUDE)
install(EXPORT expertway-targets NAMESPACE expertway:: DESTINATION ${package_dir})

configure_file(cmake/expertway-config.cmake.in expertway-config.cmake @ONLY)
write_basic_package_version_file(expertway-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/expertway-config.cmake ${PROJECT_BINARY_DIR}/expertway-config-version.cmake
        DESTINATION ${package_dir})
