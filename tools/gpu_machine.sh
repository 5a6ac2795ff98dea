#!/usr/bin/env bash
# Builds accel and runs its GPU tests and benchmarks on a machine that is offline, and has only
# Python with torch, the CUDA toolkit, g++, CMake and ninja.
#
#     tools/gpu_machine.sh pack                  beforehand, on Debian 12: fills .gpu-kit/
#     tools/gpu_machine.sh run [CMAKE ARGS...]   on the GPU machine, with that folder
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
kit=$PWD/.gpu-kit

# Debian 12's libraries also run on later versions of Debian and Ubuntu.
pack() {
  rm -rf "$kit"
  mkdir "$kit"
  cd "$kit"
  apt-get download -qq libdeflate-dev libdeflate0 libfmt-dev libfmt9 libgmock-dev libgtest-dev \
    libpcre2-8-0 libpcre2-dev libpng-dev libpng16-16 libyaml-cpp-dev libyaml-cpp0.7 \
    nlohmann-json3-dev zlib1g-dev
  du -sh "$kit"
}

run() {
  local build=$PWD/build/gpu-machine package torch failed=0
  compgen -G "$kit/*.deb" >/dev/null || {
    echo "$kit is missing. Make it with: $0 pack" >&2
    exit 2
  }
  mkdir -p "$build/kit"
  for package in "$kit"/*.deb; do dpkg --extract "$package" "$build/kit"; done
  torch=$(python3 -c 'import importlib.util as u; print(u.find_spec("torch").origin)')
  cmake -S . -B "$build" -G Ninja -DACCEL_USE_MPI=OFF \
    "-DCMAKE_PREFIX_PATH=$(dirname "$torch");$build/kit/usr" "$@"
  cmake --build "$build" --parallel "$(nproc)" --target accel_tests step_benchmark
  "$build/bin/accel" env | sed "/^$/,\$d"

  ctest --test-dir "$build" --label-regex '^(gpu|multi_gpu)$' --parallel "$(nproc)" \
    --output-on-failure || failed=1
  # Without a GPU all tests are skipped, and it is this that fails.
  python3 benchmarks/run.py "$build" gpu_step --rounds 1 || failed=1
  return "$failed"
}

case ${1:-} in
  pack) pack ;;
  run) run "${@:2}" ;;
  *) sed -n '2,6s/^# \?//p' "$0" >&2 && exit 2 ;;
esac
