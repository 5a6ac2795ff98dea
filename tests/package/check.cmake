# Installs the build in BUILD, moves it, and builds and tests a user's project that is told nothing
# but the prefix.
set(work "${BUILD}/tests/package")
file(REMOVE_RECURSE "${work}")
unset(ENV{CMAKE_PREFIX_PATH})

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

run("${CMAKE_COMMAND}" --install "${BUILD}" --prefix "${work}/staged")
file(RENAME "${work}/staged" "${work}/prefix")
run("${CMAKE_COMMAND}" -S "${CMAKE_CURRENT_LIST_DIR}" -B "${work}/user" -G "${GENERATOR}"
    "-DCMAKE_CXX_COMPILER=${COMPILER}" "-DCMAKE_PREFIX_PATH=${work}/prefix")
run("${CMAKE_COMMAND}" --build "${work}/user")
run("${CMAKE_CTEST_COMMAND}" --test-dir "${work}/user" --output-on-failure --no-tests=error)
