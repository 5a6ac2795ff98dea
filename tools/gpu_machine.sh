#!/usr/bin/env bash
# Checks accel on a GPU machine that is offline, or lent for half an hour. It needs Python with torch,
# accelerate, transformers and psutil, the CUDA toolkit, g++, CMake and ninja.
#
#     tools/gpu_machine.sh pack              Beforehand, on Debian 12: fills .gpu-kit/
#     tools/gpu_machine.sh STAGE [FOLDER]    On the GPU machine, with that folder, in this order:
#
#   smoke     Builds the library, and trains on one and two ranks and in bf16
#   nccl      The GPU suites on two ranks over NCCL
#   one_gpu   The GPU suites without NCCL, and NCCL's failures
#   speed     A step of a billion weights in bf16 beside Accelerate, with memory and profiles
#   compile   Small models with and without CUDA graphs, beside torch.compile
#
# A stage ends after 9 minutes. Run it again to go on with its build. Its log goes to FOLDER, by
# default $OUT or build/gpu-logs. With REHEARSE=1, CPUs and simulated GPUs stand in for the GPU.
set -euo pipefail
script=$(realpath "${BASH_SOURCE[0]}")
root=$(dirname "$(dirname "$script")")
kit=$root/.gpu-kit
build=$root/build/gpu-machine
stage_seconds=530
failed=0

# What stands for two ranks on NCCL, and for ranks that share the GPU.
if [[ ${REHEARSE:-} == 1 ]]; then
  device=cpu with_nccl=simulated_gpus without_nccl=one_simulated_gpu benchmark=billion_rehearsal
else
  device=cuda with_nccl=one_gpu_with_nccl without_nccl=one_gpu benchmark=billion_step
fi

# Debian 12's libraries also run on later versions of Debian and Ubuntu.
pack() {
  rm -rf "$kit"
  mkdir "$kit"
  cd "$kit"
  apt-get download -qq libdeflate-dev libdeflate0 libfmt-dev libfmt9 libgmock-dev libgtest-dev \
    libpcre2-8-0 libpcre2-dev libpng-dev libpng16-16 libyaml-cpp-dev libyaml-cpp0.7 \
    nlohmann-json3-dev zlib1g zlib1g-dev
  du -sh "$kit"
}

# Runs a command, and goes on if it fails.
check() {
  echo "== $SECONDS s: $*"
  "$@" || {
    echo "== FAILED: $*"
    failed=1
  }
}

configure() {
  [[ -e $build/build.ninja ]] && return
  local package torch suites
  compgen -G "$kit/*.deb" >/dev/null || {
    echo "$kit is missing. Make it with: $0 pack" >&2
    exit 2
  }
  mkdir -p "$build/kit"
  for package in "$kit"/*.deb; do dpkg --extract "$package" "$build/kit"; done
  # Debian's link to zlib is absolute.
  ln -sf "$build"/kit/lib/*/libz.so.1 "$build"/kit/usr/lib/*/libz.so
  torch=$(python3 -c 'import importlib.util as u; print(u.find_spec("torch").origin)')
  suites=$(sed -n 's/^add_suite(\([^ ]*\) .*ON_[A-Z_]*GPUS.*/\1/p' tests/*/suites.cmake | paste -sd '|')
  cmake -S . -B "$build" -G Ninja -DCMAKE_BUILD_TYPE=Release -DACCEL_USE_MPI=OFF \
    -DCMAKE_DISABLE_FIND_PACKAGE_CURL=ON -DACCEL_TEST_SECONDS=300 \
    "-DACCEL_SUITES=^($suites|scale/jobs)$" \
    "-DCMAKE_PREFIX_PATH=$(dirname "$torch");$build/kit/usr"
}

compile() {
  configure
  echo "== $SECONDS s: building $*"
  cmake --build "$build" --parallel "$(nproc)" --target "$@"
}

# ctest counts a test that lacks its GPU as skipped, and succeeds.
require_gpu() {
  [[ $device == cpu ]] || python3 -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' || {
    echo "This machine has no GPU. To rehearse, set REHEARSE=1." >&2
    exit 2
  }
}

# suites PLACE PARTS: runs the suites on that device, each divided into parts that run side by side.
suites() {
  local part job jobs=()
  for ((part = 0; part < $2; ++part)); do
    GTEST_TOTAL_SHARDS=$2 GTEST_SHARD_INDEX=$part ctest --test-dir "$build" --output-on-failure \
      --no-tests=error --parallel "$(($(nproc) < 6 ? $(nproc) : 6))" --tests-regex "^$1/" &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do check wait "$job"; done
}

smoke() {
  compile accel_cli accel_self_test gpt_example
  check accel env
  check python3 tests/device/nvrtc.py "$build/lib/libaccel.so"
  check accel test --no_default_config --device "$device"
  check accel launch --no_default_config --device "$device" --num_processes 1 \
    "$(find "$build" -name self_test -type f)"
  check env LD_DEBUG=libs "LD_DEBUG_OUTPUT=$build/libraries" accel launch --no_default_config \
    --device "$device" --num_processes 1 --mixed_precision bf16 "$build/examples/gpt" --steps 20
  cat "$build"/libraries.* | grep 'calling init.*nvrtc' || echo "NVRTC was not loaded."
  rm "$build"/libraries.*
  # The next stage goes on where this build stops.
  local left=$((stage_seconds - SECONDS - 10))
  ((left <= 0)) || timeout "$left" cmake --build "$build" --parallel "$(nproc)" \
    --target accel_tests step_benchmark || true
}

nccl() {
  compile accel_tests
  # Most of the time goes into waiting for NCCL to connect and to close.
  NCCL_DEBUG=WARN suites "$with_nccl" $((($(nproc) + 3) / 4))
}

ends_at_deadline() {
  accel launch --no_default_config --num_processes 2 --timeout 15 "$@" 2>&1 | tee "$build/ending" || true
  grep -q 'waited 15 s.*connecting of the GPUs' "$build/ending"
}

one_gpu() {
  compile accel_tests
  local job=("$build/tests/accel_tests" "--on=$with_nccl" --gtest_also_run_disabled_tests)
  suites "$without_nccl" $((($(nproc) + 7) / 8))
  check ends_at_deadline "${job[@]}" --gtest_filter=DISABLED_InJob.OneRankStaysAwayFromNccl
  check env ACCEL_TIMEOUT=15 TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC=20 timeout 180 \
    python3 -m torch.distributed.run --no-python --nproc-per-node=2 --max-restarts=1 \
    --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 \
    "${job[@]}" --gtest_filter=DISABLED_InJob.FailsInNcclOnlyInTheFirstAttempt
}

speed() {
  compile accel_cli step_benchmark
  rm -rf "$build/traces"
  trap 'tar -czf "$logs/traces.tar.gz" -C "$build" traces' EXIT
  check python3 benchmarks/run.py "$build" "$benchmark" --rounds 1 --traces "$build/traces"
}

compiled_speed() {
  compile accel_cli step_benchmark exported_step_benchmark
  check python3 benchmarks/run.py "$build" gpu_compile --rounds 1
}

case ${1:-} in
  pack) pack ;;
  smoke | nccl | one_gpu | speed | compile)
    logs=$(realpath -m "${2:-${OUT:-$root/build/gpu-logs}}")
    mkdir -p "$logs"
    timeout --kill-after 5 "$stage_seconds" bash "$script" --inside "$1" "$logs" 2>&1 |
      tee "$logs/$1.log" || failed=$?
    ((failed == 124)) && echo "== out of time" | tee -a "$logs/$1.log"
    echo "== $1 took $SECONDS s and exits with $failed" | tee -a "$logs/$1.log"
    exit "$failed"
    ;;
  --inside)
    logs=$3
    export PATH=$build/bin:$PATH PYTHONUNBUFFERED=1
    cd "$root"
    require_gpu
    case $2 in
      smoke) smoke ;;
      nccl) nccl ;;
      one_gpu) one_gpu ;;
      speed) speed ;;
      compile) compiled_speed ;;
    esac
    exit "$failed"
    ;;
  *) sed -n '2,15s/^# \?//p' "$0" >&2 && exit 2 ;;
esac
