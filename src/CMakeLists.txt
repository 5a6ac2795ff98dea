# Sets `result` to the source files that lie directly in the folders.
function(find_sources result)
  list(TRANSFORM ARGN APPEND /*.cpp OUTPUT_VARIABLE patterns)
  list(TRANSFORM patterns REPLACE "^\\./" "")
  file(GLOB found CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" ${patterns})
  set(${result} ${found} PARENT_SCOPE)
endfunction()

# What the library and the command share. It does not use LibTorch.
find_sources(sources base config)
add_library(accel_core OBJECT ${sources} state/discovery.cpp)
accel_set_warnings(accel_core)
accel_group_by_folder(accel_core)
set_target_properties(accel_core PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(accel_core PUBLIC . "${PROJECT_SOURCE_DIR}/include")
set_property(SOURCE base/versions.cpp PROPERTY COMPILE_DEFINITIONS
  ACCEL_VERSION="${PROJECT_VERSION}" ACCEL_HAS_CUDA=$<IF:$<BOOL:${ACCEL_HAS_CUDA}>,true,false>)
target_link_libraries(accel_core PUBLIC ${ACCEL_FMT} accel::pcre2 Threads::Threads)

# The files of checkpoints, likewise.
find_sources(sources formats formats/pt2 checkpoint/storage)
add_library(accel_formats OBJECT ${sources})
accel_set_warnings(accel_formats)
accel_group_by_folder(accel_formats)
set_target_properties(accel_formats PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_link_libraries(accel_formats PUBLIC accel_core accel::libdeflate nlohmann_json::nlohmann_json)

# The kernels' inner loops. These options let the compiler vectorise them, and keep infinities and NaN.
find_sources(sources kernels/loops)
add_library(accel_loops OBJECT ${sources})
accel_set_warnings(accel_loops)
accel_group_by_folder(accel_loops)
set_target_properties(accel_loops PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(accel_loops PRIVATE .)
target_compile_options(accel_loops PRIVATE -fopenmp-simd -ffp-contract=fast -fno-trapping-math -fno-math-errno)
# g++ 12 merges the subscripts of arrays with different lengths, and then warns of their bounds.
target_compile_options(accel_loops PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-ipa-icf>)

find_sources(sources api checkpoint checkpoint/state comm comm/gpu comm/shm comm/store comm/watch data
  exported graph kernels optim parallel parallel/data parallel/pipeline parallel/sequence parallel/tensor rewrite
  state torch_internals trace tracking training tuning weights weights/sharding)
list(REMOVE_ITEM sources state/discovery.cpp tracking/http.cpp tracking/no_http.cpp)
add_library(accel SHARED ${sources} device/gpus.cpp)
add_library(accel::accel ALIAS accel)
if(ACCEL_HAS_MPI)
  target_sources(accel PRIVATE comm/mpi/mpi_board.cpp comm/mpi/runtime.cpp comm/mpi/transport.cpp)
  target_link_libraries(accel PRIVATE MPI::MPI_CXX)
else()
  target_sources(accel PRIVATE comm/mpi/absent.cpp)
endif()
if(ACCEL_HAS_CURL)
  target_sources(accel PRIVATE tracking/http.cpp)
  target_link_libraries(accel PRIVATE CURL::libcurl)
else()
  target_sources(accel PRIVATE tracking/no_http.cpp)
endif()
if(ACCEL_HAS_CUDA)
  target_sources(accel PRIVATE device/cuda.cpp)
  target_link_libraries(accel PRIVATE accel::libtorch_cuda)
  set_source_files_properties(device/cuda.cpp PROPERTIES
    COMPILE_DEFINITIONS USE_C10D_NCCL SKIP_PRECOMPILE_HEADERS ON)
else()
  target_sources(accel PRIVATE device/no_cuda.cpp)
endif()
accel_compile_with_libtorch(accel)
accel_group_by_folder(accel)
# g++ takes a SmallVector inside LibTorch's TensorIterator for uninitialised.
set_property(SOURCE torch_internals/cpu_loops.cpp PROPERTY COMPILE_OPTIONS
  $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
target_include_directories(accel PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_link_libraries(accel PUBLIC accel::libtorch
  PRIVATE accel_core accel_formats accel_loops PNG::PNG ${CMAKE_DL_LIBS})
# Its exit handler must still be there when a program that loaded it with dlopen() ends.
target_link_options(accel PRIVATE LINKER:-z,nodelete)
# clang leaves a sanitizer's runtime to the program.
if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize=")
  target_link_options(accel PRIVATE LINKER:--no-undefined)
endif()
# The headers' templates call into the library, so each minor version has its own binary interface.
set_target_properties(accel PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib"
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

add_subdirectory(cli)
add_subdirectory(foreign)
