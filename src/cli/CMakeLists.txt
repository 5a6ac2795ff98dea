# The accel command. It does not link LibTorch, so it starts at once.
add_executable(accel_cli
  ../base/text_file.cpp
  ../config/document.cpp
  ../config/files.cpp
  ../config/flags.cpp
  ../config/render.cpp
  ../config/resolve.cpp
  checkpoint_commands.cpp
  config_command.cpp
  env_command.cpp
  estimate_command.cpp
  gpu_list.cpp
  hostfile.cpp
  failure_mark.cpp
  job_command.cpp
  launch.cpp
  main.cpp
  noise_filter.cpp
  parent.cpp
  placement.cpp
  rank_output.cpp
  run_rank.cpp
  run_ranks.cpp
  supervisor.cpp
)
add_executable(accel::cli ALIAS accel_cli)
accel_set_warnings(accel_cli)
accel_group_by_folder(accel_cli)
target_link_libraries(accel_cli PRIVATE
  accel_core accel_formats Iconv::Iconv yaml-cpp::yaml-cpp util)
set_target_properties(accel_cli PROPERTIES
  OUTPUT_NAME accel EXPORT_NAME cli RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

# The program of `accel test`. It lies at the same place from the command, built or installed.
set(self_test_dir "${CMAKE_INSTALL_FULL_LIBEXECDIR}/accel")
file(RELATIVE_PATH to_self_test "${CMAKE_INSTALL_FULL_BINDIR}" "${self_test_dir}")
file(RELATIVE_PATH to_library "${self_test_dir}" "${CMAKE_INSTALL_FULL_LIBDIR}")
accel_add_program(accel_self_test self_test self_test.cpp)
set_target_properties(accel_self_test PROPERTIES INSTALL_RPATH "$ORIGIN/${to_library}"
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin/${to_self_test}")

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
  "ACCEL_MPIEXEC=\"${mpiexec}\""
  "ACCEL_OPEN_MPI=\"${open_mpi}\""
  "ACCEL_SELF_TEST=\"${to_self_test}/self_test\"")
