#!/bin/sh
# Runs a sweep that counts primes on a temporary cluster. One filter edits the job, and another delays it.
set -eu
cd "$(dirname "$0")"
unset GRIDGATE_URL GRIDGATE_REDIS_URL
GRIDGATE_HOME=$(mktemp -d)
export GRIDGATE_HOME
trap 'gridgate down --cancel && rm -rf "$GRIDGATE_HOME"' EXIT
trap 'exit 1' INT TERM
cp -r gridgate.toml filters "$GRIDGATE_HOME"

run_step() {
    printf '\n$ %s\n' "$*"
    "$@"
}

run_step gridgate up
run_step gridgate run primes.xml --workdir . --export PATH
run_step gridgate history last
run_step gridgate show last
gridgate logs last | awk '{ total += $1 } END { printf "\nThere are %d primes below 20 million.\n\n", total }'
