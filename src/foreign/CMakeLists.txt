# The C interface. It is a library of its own, so that a C program gets none of LibTorch's flags.
find_sources(sources .)
add_library(accel_c SHARED ${sources} ../config/reading/document.cpp ../config/reading/text_file.cpp)
add_library(accel::c ALIAS accel_c)
target_link_libraries(accel_c PRIVATE ${ACCEL_FMT} accel yaml-cpp::yaml-cpp)
accel_compile_with_libtorch(accel_c)
accel_group_by_folder(accel_c)
target_include_directories(accel_c PRIVATE .. PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
set_target_properties(accel_c PROPERTIES EXPORT_NAME c)
set(libraries accel_c)

if(ACCEL_HAS_FORTRAN)
  # The header's folder also has that compiler's own C headers, so it cannot go on the include path.
  configure_file("${ACCEL_FORTRAN_BINDING}" binding/ISO_Fortran_binding.h COPYONLY)
  target_include_directories(accel_c SYSTEM PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/binding")
  # This file stays out of accel_fortran, so that the two compilers need not link together.
  target_sources(accel_c PRIVATE fortran/descriptors.cpp)
  set_source_files_properties(fortran/descriptors.cpp PROPERTIES
    COMPILE_DEFINITIONS _Bool=bool SKIP_PRECOMPILE_HEADERS ON)

  add_library(accel_fortran SHARED fortran/accel.f90)
  add_library(accel::fortran ALIAS accel_fortran)
  target_link_libraries(accel_fortran PUBLIC accel_c)
  target_compile_options(accel_fortran PRIVATE "$<$<Fortran_COMPILER_ID:GNU>:-std=f2018;-Wall;-Wextra>")
  set(modules "${CMAKE_CURRENT_BINARY_DIR}/modules")
  set_target_properties(accel_fortran PROPERTIES
    EXPORT_NAME fortran Fortran_MODULE_DIRECTORY "${modules}")
  target_include_directories(accel_fortran INTERFACE "$<BUILD_INTERFACE:${modules}>")
  install(FILES "${modules}/accel.mod" TYPE INCLUDE)
  list(APPEND libraries accel_fortran)
endif()

set_target_properties(${libraries} PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib"
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} INSTALL_RPATH "$ORIGIN")
install(TARGETS ${libraries} EXPORT accelTargets)
add_custom_target(accel_installed)
add_dependencies(accel_installed accel_cli accel_self_test ${libraries})
