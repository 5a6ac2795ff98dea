# The conda package for CPUs. docs/installing.md says how to build it.
context:
  version: 0.1.0

package:
  name: accel
  version: ${{ version }}

source:
  path: ../..

build:
  number: 0
  skip: not linux
  script:
    - >-
      cmake -S . -B conda-build -G Ninja $CMAKE_ARGS -DCMAKE_INSTALL_PREFIX="$PREFIX"
      -DCMAKE_INSTALL_LIBDIR=lib -DCMAKE_BUILD_TYPE=Release
      -DACCEL_BUILD_TESTS=OFF -DACCEL_BUILD_EXAMPLES=OFF -DACCEL_USE_CUDA=OFF
    - cmake --build conda-build --parallel "$CPU_COUNT"
    - cmake --install conda-build

requirements:
  build:
    - ${{ compiler('cxx') }}
    - ${{ compiler('fortran') }}
    - ${{ stdlib('c') }}
    - cmake >=3.25
    - ninja
  host:
    - libtorch 2.14.* cpu*
    - openmpi 5.*
    - fmt
    - libcurl
    - libdeflate
    - libpng
    - nlohmann_json
    - pcre2
    - yaml-cpp
    - zlib
  run:
    # accel uses LibTorch's internals, which may change in any version.
    - ${{ pin_compatible('libtorch', lower_bound='x.x.x', upper_bound='x.x.x') }}

tests:
  - package_contents:
      files:
        - include/accel.mod
        - lib/pkgconfig/accel.pc
        - lib/pkgconfig/accel-fortran.pc
  - script:
      - accel test --no_default_config

about:
  license: Apache-2.0
  license_file: LICENSE
  summary: Distributed training for LibTorch, from C++, C and Fortran
