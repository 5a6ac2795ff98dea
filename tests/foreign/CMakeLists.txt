# The host programs. C is enabled only here, since another vendor's C compiler would replace the
# settings of the precompiled header.
enable_language(C)

if(ACCEL_HAS_MPI)
  add_executable(c_host host.c)
  target_link_libraries(c_host PRIVATE accel::c MPI::MPI_CXX m)
  target_compile_options(c_host PRIVATE -Wall -Wextra -Wpedantic -Wshadow)
  set_target_properties(c_host PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
endif()

if(MPI_Fortran_HAVE_F08_MODULE)
  add_executable(fortran_host host.f90)
  target_link_libraries(fortran_host PRIVATE accel::fortran MPI::MPI_Fortran)
  target_compile_options(fortran_host PRIVATE "$<$<Fortran_COMPILER_ID:GNU>:-ffpe-trap=invalid,zero,overflow>")
endif()
