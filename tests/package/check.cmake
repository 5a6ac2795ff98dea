# Builds and tests a user's project, which gets accel by ROUTE:
#   installed  from the build in BUILD, installed and then moved
#   archive    from its CPack archive
#   fetched    through FetchContent, from a git repository of the sources. This one is slow
set(work "${BUILD}/tests/package/${ROUTE}")
file(REMOVE_RECURSE "${work}")

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

if(ROUTE STREQUAL "fetched")
  string(TOUPPER "$ENV{RUN_SLOW}" is_wanted)
  find_program(git git)
  if(NOT is_wanted OR NOT git)
    message("Skipped: it needs RUN_SLOW=1 and git.")
    return()
  endif()
  foreach(part CMakeLists.txt LICENSE cmake include src third_party)
    file(COPY "${CMAKE_CURRENT_LIST_DIR}/../../${part}" DESTINATION "${work}/repository")
  endforeach()
  set(git "${git}" -C "${work}/repository" -c user.name=test -c user.email=test@localhost)
  run(${git} init --quiet --initial-branch main)
  run(${git} add .)
  run(${git} commit --quiet --no-verify --no-gpg-sign --message sources)
  set(where "-DACCEL_REPOSITORY=file://${work}/repository" "-DLibTorch_ROOT_DIR=${LIBTORCH}")
else()
  if(ROUTE STREQUAL "installed")
    run("${CMAKE_COMMAND}" --install "${BUILD}" --prefix "${work}/staged/accel")
  else()
    run("${CMAKE_CPACK_COMMAND}" --config "${BUILD}/CPackConfig.cmake" -B "${work}/packed")
    file(GLOB archive "${work}/packed/*.tar.gz")
    file(ARCHIVE_EXTRACT INPUT "${archive}" DESTINATION "${work}/staged")
  endif()
  file(GLOB staged "${work}/staged/*")
  file(RENAME "${staged}" "${work}/prefix")
  # The project is told nothing but the prefix.
  unset(ENV{CMAKE_PREFIX_PATH})
  set(where "-DCMAKE_PREFIX_PATH=${work}/prefix")
endif()

cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
run("${CMAKE_COMMAND}" -S "${CMAKE_CURRENT_LIST_DIR}" -B "${work}/user" -G "${GENERATOR}"
    "-DCMAKE_CXX_COMPILER=${COMPILER}" ${where})
run("${CMAKE_COMMAND}" --build "${work}/user" --parallel ${cores})
run("${CMAKE_CTEST_COMMAND}" --test-dir "${work}/user" --output-on-failure --no-tests=error)
file(REMOVE_RECURSE "${work}")
