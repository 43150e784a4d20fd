"""A fake licence server that keeps its state in a file, and refuses a checkout when no token is free.

fake_license_server.py FILE status plain|lmstat
fake_license_server.py FILE checkout|checkin USER
"""

import fcntl
import json
import sys


def print_status(output_format, total, users):
    if output_format == "plain":
        print("solver", total, len(users))
        return
    print(f"Users of solver:  (Total of {total} licenses issued;  Total of {len(users)} licenses in use)\n")
    print('  "solver" v1.0, vendor: acme\n  floating license\n')
    for user in users:
        print(f"    {user} desk /dev/tty (v1.0) (server/27000 101), start Mon 1/4 9:00")


def main(state_path, action, argument):
    with open(state_path, "r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        state = json.load(file)
        if action == "status":
            print_status(argument, state["total"], state["users"])
            return
        if action == "checkin":
            state["users"].remove(argument)
        elif len(state["users"]) < state["total"]:
            state["users"].append(argument)
        else:
            sys.exit("Licensed number of users already reached.")
        file.seek(0)
        file.truncate()
        json.dump(state, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
