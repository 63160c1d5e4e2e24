#!/usr/bin/env bash
# Usage: scripts/clang-tidy.sh <a configured build folder> <jobs>
set -euo pipefail
build=$1
jobs=$2

built_files() { grep -oP '"file": "\K'"$PWD/(src|python|tests)/.*\.$1"'(?=")' "$build/compile_commands.json" | sort -u; }
tidy() { xargs --no-run-if-empty --max-procs="$jobs" -I{} clang-tidy --quiet {} "$@"; }
status=0

built_files cpp | tidy -p "$build" || status=1
# shellcheck disable=SC2046  # The flags are separate words.
find examples -name '*.cpp' | tidy -- -std=c++20 -Iinclude -DOMPI_SKIP_MPICXX $(mpicxx --showme:compile) || status=1

# Clang does not know nvcc's flags, so it gets its own.
if nvcc=$(grep -oP '^CMAKE_CUDA_COMPILER:\w+=\K.*' "$build/CMakeCache.txt"); then
  toolkit=$(dirname "$(dirname "$(realpath "$nvcc")")")
  built_files cu | tidy -- -std=c++20 -Iinclude -Isrc -DFMT_HEADER_ONLY -DEXPERTWAY_WITH_CUDA \
    --cuda-path="$toolkit" -isystem "$toolkit/include/cccl" --cuda-device-only --cuda-gpu-arch=sm_90 \
    -Wno-unknown-cuda-version || status=1
fi
exit $status
