# Installs the library, its headers, the command and the package for find_package(accel).
include(CMakePackageConfigHelpers)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/accel")
install(TARGETS accel accel_cli EXPORT accelTargets)
install(TARGETS accel_self_test DESTINATION "${CMAKE_INSTALL_LIBEXECDIR}/accel")
install(DIRECTORY include/accel TYPE INCLUDE)
install(EXPORT accelTargets NAMESPACE accel:: DESTINATION "${package_dir}")
install(FILES LICENSE DESTINATION "${CMAKE_INSTALL_DOCDIR}")

configure_package_config_file(cmake/accelConfig.cmake.in accelConfig.cmake
  INSTALL_DESTINATION "${package_dir}")
write_basic_package_version_file(accelConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES
  "${PROJECT_BINARY_DIR}/accelConfig.cmake"
  "${PROJECT_BINARY_DIR}/accelConfigVersion.cmake"
  cmake/accelTesting.cmake
  third_party/FindLibTorch.cmake
  DESTINATION "${package_dir}")

function(accel_install_pkg_config name language libraries)
  file(RELATIVE_PATH to_prefix "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_PREFIX}")
  file(RELATIVE_PATH libdir "${CMAKE_INSTALL_PREFIX}" "${CMAKE_INSTALL_FULL_LIBDIR}")
  file(RELATIVE_PATH includedir "${CMAKE_INSTALL_PREFIX}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
  configure_file(cmake/accel.pc.in ${name}.pc @ONLY)
  install(FILES "${PROJECT_BINARY_DIR}/${name}.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
endfunction()
accel_install_pkg_config(accel C -laccel_c)
if(ACCEL_HAS_FORTRAN)
  accel_install_pkg_config(accel-fortran Fortran "-laccel_fortran -laccel_c")
endif()

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_VENDOR accel)
  set(CPACK_RESOURCE_FILE_LICENSE "${PROJECT_SOURCE_DIR}/LICENSE")
  set(CPACK_PACKAGE_FILE_NAME
    "accel-${PROJECT_VERSION}-libtorch${LibTorch_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR}")
  include(CPack)
endif()
