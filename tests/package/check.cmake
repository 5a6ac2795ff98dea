# Builds and tests a user's project, which gets accel by ROUTE:
#   packaged  from the CPack archive of the build in BUILD, which must hold what it installs
#   fetched   through FetchContent, from a git repository of the sources, configured with OPTIONS
# With KEEP, the project's build stays in BUILD/tests/package/ROUTE/user.
set(work "${BUILD}/tests/package/${ROUTE}")
file(REMOVE_RECURSE "${work}")

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

if(ROUTE STREQUAL "fetched")
  find_program(git git REQUIRED)
  foreach(part CMakeLists.txt LICENSE cmake include src third_party)
    file(COPY "${CMAKE_CURRENT_LIST_DIR}/../../${part}" DESTINATION "${work}/repository")
  endforeach()
  set(git "${git}" -C "${work}/repository" -c user.name=test -c user.email=test@localhost)
  run(${git} init --quiet --initial-branch main)
  run(${git} add .)
  run(${git} commit --quiet --no-verify --no-gpg-sign --message sources)
  set(where "-DACCEL_REPOSITORY=file://${work}/repository" ${OPTIONS})
else()
  run("${CMAKE_CPACK_COMMAND}" --config "${BUILD}/CPackConfig.cmake" -B "${work}/packed")
  file(GLOB archive "${work}/packed/*.tar.gz")
  file(ARCHIVE_EXTRACT INPUT "${archive}" DESTINATION "${work}/staged")
  file(GLOB staged "${work}/staged/*")
  file(RENAME "${staged}" "${work}/prefix")
  run("${CMAKE_COMMAND}" --install "${BUILD}" --prefix "${work}/installed")
  file(GLOB_RECURSE installed RELATIVE "${work}/installed" "${work}/installed/*")
  file(GLOB_RECURSE packaged RELATIVE "${work}/prefix" "${work}/prefix/*")
  if(NOT installed STREQUAL packaged)
    message(FATAL_ERROR "The archive holds ${packaged}, but the build installs ${installed}")
  endif()
  # The project is told nothing but the prefix.
  unset(ENV{CMAKE_PREFIX_PATH})
  set(where "-DCMAKE_PREFIX_PATH=${work}/prefix")
endif()

cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
run("${CMAKE_COMMAND}" -S "${CMAKE_CURRENT_LIST_DIR}" -B "${work}/user" -G "${GENERATOR}"
    "-DCMAKE_CXX_COMPILER=${COMPILER}" ${where})
run("${CMAKE_COMMAND}" --build "${work}/user" --parallel ${cores})
run("${CMAKE_CTEST_COMMAND}" --test-dir "${work}/user" --output-on-failure --no-tests=error)
if(NOT KEEP)
  file(REMOVE_RECURSE "${work}")
endif()
