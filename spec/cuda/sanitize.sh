#!/bin/bash
# usage: spec/cuda/sanitize.sh memcheck|racecheck [FILE...]
# Runs the GPU specs under compute-sanitizer, JOBS files at a time, and prints a line for each file.
set -uo pipefail
self=$(readlink -f "$0")

# As TAPER_UNDER. A backtrace through code that LuaJIT compiled would abort the process. racecheck reports hazards inside
# the Hopper kernels of cuBLASLt and cuDNN, which are not ours to mend.
if [ -n "${SANITIZER_TOOL:-}" ]; then
    options=(--tool "$SANITIZER_TOOL" --error-exitcode 77 --report-api-errors no --require-cuda-init no --show-backtrace no)
    for library in nvjet xmma cutlass cudnn; do
        [ "$SANITIZER_TOOL" = memcheck ] || options+=(--kernel-name-exclude "kns=$library")
    done
    exec env -u TAPER_UNDER compute-sanitizer "${options[@]}" --target-processes application-only "$@"
fi

check_file() {
    local under=$self output status
    # This file's work is done by the processes that it starts.
    [ "$2" != spec/train/checkpoint_spec.lua ] || under="env TAPER_UNDER=$self"
    output=$(JOBS='' SANITIZER_TOOL=$1 TAPER_UNDER=$under build/bin/taper spec/run.lua "$2" --tags=cuda \
        "--exclude-tags=nosanitize,no$1" 2>&1 </dev/null)
    status=$?
    if ((status)); then
        printf '%s FAILED with status %d\n%s\n' "$2" $status "$output"
    else
        echo "$2 is clean: $(grep ' passed, ' <<<"$output"), in $SECONDS s"
    fi
    return $((status > 0))
}

case ${1:-} in
memcheck | racecheck) tool=$1 && shift ;;
*) sed -n 's/^# usage/usage/p' "$self" >&2 && exit 2 ;;
esac
cd "$(dirname "$self")/../.." || exit
build/bin/taper -e 'assert(require("taper").cuda.is_available())' || exit
(($#)) || set -- $(find spec -name '*_spec.lua' -not -path 'spec/cross/*' -not -path 'spec/mpi/*' | sort)
export self && export -f check_file
printf '%s\n' "$@" | xargs -P "${JOBS:-$(nproc)}" -n 1 bash -c 'check_file "$@"' - "$tool"
