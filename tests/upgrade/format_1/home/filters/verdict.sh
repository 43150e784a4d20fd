#!/bin/sh
# Exits with the code in work/verdicts/NAME, where NAME is the job's name, or with 0 if there is no such file.
for path in ../../work/verdicts/*; do
    if grep -q " Name=\"${path##*/}\"" "$1"; then
        exit "$(cat "$path" || echo 0)"
    fi
done
exit 0
