"""Typed atomic updates of a value in a filter's store."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from gridgate import Context


def update_state[State: Struct, Result](
    context: Context, key: str, state_type: type[State], mutate: Callable[[State], Result]
) -> tuple[State, Result]:
    """Atomically apply `mutate` to the value of `key`. Return the new value and the result of `mutate`.

    An absent value starts with the defaults of `state_type`. `mutate` is called again after a concurrent write.
    """
    results = []

    def change(stored: dict[str, Any]) -> State:
        state = msgspec.convert(stored, state_type, str_keys=True)
        results.append(mutate(state))
        return state

    return context.store.update(key, change, {}), results[-1]
