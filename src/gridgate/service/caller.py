"""The identity of a caller that connects to Redis directly, without a token."""

import os
import pwd

from gridgate.model.views import Caller


def get_local_caller() -> Caller:
    """Return this process's account. It is an administrator, because access to Redis allows everything."""
    try:
        return Caller(pwd.getpwuid(os.geteuid()).pw_name, admin=True)
    except KeyError:
        return Caller(os.environ.get("USER") or str(os.geteuid()), admin=True)
