# The accel command. It does not link LibTorch, so it starts at once.
find_sources(sources . ../config/reading)
list(REMOVE_ITEM sources self_test.cpp)
add_executable(accel_cli ${sources})
add_executable(accel::cli ALIAS accel_cli)
accel_set_warnings(accel_cli)
accel_group_by_folder(accel_cli)
# Before glibc 2.34, rt and util are libraries of their own.
target_link_libraries(accel_cli PRIVATE accel_core accel_formats yaml-cpp::yaml-cpp rt util)
set_target_properties(accel_cli PROPERTIES
  OUTPUT_NAME accel EXPORT_NAME cli RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

# The program of `accel test`. It lies at the same place from the command, built or installed.
set(self_test_dir "${CMAKE_INSTALL_FULL_LIBEXECDIR}/accel")
file(RELATIVE_PATH to_self_test "${CMAKE_INSTALL_FULL_BINDIR}" "${self_test_dir}")
file(RELATIVE_PATH to_library "${self_test_dir}" "${CMAKE_INSTALL_FULL_LIBDIR}")
accel_add_program(accel_self_test self_test self_test.cpp)
set_target_properties(accel_self_test PROPERTIES INSTALL_RPATH "$ORIGIN/${to_library}"
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin/${to_self_test}")

# The library that keeps mpirun on the loopback address. mpirun has no sanitizer's runtime.
add_library(accel_loopback MODULE loopback/bind.cpp)
accel_set_warnings(accel_loopback)
target_compile_options(accel_loopback PRIVATE -fno-sanitize=all)
target_link_options(accel_loopback PRIVATE -fno-sanitize=all LINKER:--as-needed)
set_target_properties(accel_loopback PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin/${to_self_test}")
add_dependencies(accel_cli accel_loopback)
install(TARGETS accel_loopback DESTINATION "${CMAKE_INSTALL_LIBEXECDIR}/accel")

set(mpiexec "")
set(open_mpi "")
if(ACCEL_HAS_MPI)
  set(mpiexec "${MPIEXEC_EXECUTABLE}")
  execute_process(COMMAND "${mpiexec}" --version OUTPUT_VARIABLE mpiexec_version ERROR_QUIET)
  string(REGEX MATCH "Open ?(MPI|RTE)" open_mpi "${mpiexec_version}")
endif()
target_compile_definitions(accel_cli PRIVATE
  "ACCEL_COMPILER=\"${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}\""
  "ACCEL_LIBTORCH=\"${LibTorch_VERSION} in ${LibTorch_ROOT_DIR}\""
  "ACCEL_LOOPBACK=\"${to_self_test}/$<TARGET_FILE_NAME:accel_loopback>\""
  "ACCEL_MPIEXEC=\"${mpiexec}\""
  "ACCEL_OPEN_MPI=\"${open_mpi}\""
  "ACCEL_SELF_TEST=\"${to_self_test}/self_test\"")
