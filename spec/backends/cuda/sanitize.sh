#!/bin/bash
# usage: spec/backends/cuda/sanitize.sh memcheck|racecheck [FILE...]
# Runs the GPU specs under compute-sanitizer, JOBS files at a time, and prints a line for each file.
set -uo pipefail
self=$(readlink -f "$0")

# As TAPER_UNDER. A backtrace through code that LuaJIT compiled would abort the process.
if [ -n "${SANITIZER_TOOL:-}" ]; then
    [ "$SANITIZER_TOOL" != racecheck ] || export TAPER_RACECHECK=1
    exec env -u TAPER_UNDER compute-sanitizer --tool "$SANITIZER_TOOL" --log-file "$SANITIZER_LOGS/%p" --print-limit 0 \
        --report-api-errors no --require-cuda-init no --show-backtrace no --target-processes application-only "$@"
fi

# racecheck reports hazards inside the Hopper kernels of cuBLASLt and cuDNN, and crashes if told to skip those kernels.
# So the logs are read instead: any line is a finding, but for the frame and for those hazards.
findings() {
    grep -hvE -e '^=+ *(COMPUTE-SANITIZER|ERROR SUMMARY: 0 errors|RACECHECK SUMMARY.*)?$' \
        -e '(Race reported between|and) (Read|Write) access at (nvjet_|sm90_xmma_|cudnn_)' "$1"/* 2>&1
}

check_file() {
    local under=$self logs output status found
    # This file's work is done by the processes that it starts.
    [ "$2" != spec/train/checkpoint_spec.lua ] || under="env TAPER_UNDER=$self"
    logs=$(mktemp -d)
    output=$(JOBS='' SANITIZER_TOOL=$1 SANITIZER_LOGS=$logs TAPER_UNDER=$under build/bin/taper spec/run.lua "$2" \
        --tags=cuda "--exclude-tags=nosanitize,no$1" 2>&1 </dev/null)
    status=$?
    found=$(findings "$logs")
    rm -r "$logs"
    # A file with no GPU spec may never start CUDA, which the sanitizer remarks on.
    if grep -q '^0 passed' <<<"$output"; then
        found=$(grep -vF -e 'terminated before first instrumented API call' -e 'launched by child processes' <<<"$found")
    fi
    if ((status)) || [ -n "$found" ]; then
        printf '%s FAILED with status %d\n%s\n%s\n' "$2" $status "$output" "$found"
        return 1
    fi
    echo "$2 is clean: $(grep ' passed, ' <<<"$output"), in $SECONDS s"
}

case ${1:-} in
memcheck | racecheck) tool=$1 && shift ;;
*) sed -n 's/^# usage/usage/p' "$self" >&2 && exit 2 ;;
esac
cd "$(dirname "$self")/../../.." || exit
build/bin/taper -e 'assert(require("taper").cuda.is_available())' || exit
(($#)) || set -- $(find spec -name '*_spec.lua' -not -path 'spec/cross/*' -not -path 'spec/mpi/*' | sort)
export self && export -f check_file findings
printf '%s\n' "$@" | xargs -P "${JOBS:-$(nproc)}" -n 1 bash -c 'check_file "$@"' - "$tool"
