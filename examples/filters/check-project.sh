#!/bin/sh
# A submission filter. $1 is the job's XML file, and the last line printed is the reason that the user sees.

project=$(sed -n 's/^<Job .* Project="\([^"]*\)".*/\1/p' "$1")
case $project in
    P-[0-9][0-9][0-9][0-9])
        exit 0 ;;
    "")
        sed -i 's/^<Job /<Job Project="P-0000" /' "$1"
        echo "Assigned to the default project."
        exit 1 ;;
    *)
        echo "Project codes look like P-1234."
        exit 2 ;;
esac
