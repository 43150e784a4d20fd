"""The types with which `operations` declares an operation."""

from typing import ClassVar, Literal, Self, get_args

from msgspec import Struct

from gridgate.service.validation import validate_struct


class Route(Struct, frozen=True):
    """How an operation maps to HTTP.

    A field that `path` names is a path parameter. The other fields form the JSON body of a POST, or else the query.
    """

    method: Literal["GET", "POST", "DELETE"]
    path: str
    """Relative to /api. `{job}` is the field `job_id`, for which the server also accepts `last` and `key:K`."""
    status: int = 200
    alias: str | None = None
    """A second path for the same operation."""
    body_field: str | None = None
    """The field that is the whole body. The other fields then go in the query."""
    timeout: float = 15
    """Seconds for which the client waits for the response."""
    blocking: bool = False
    """The handler waits for another process, so the server runs it in a separate thread pool."""
    read_only: bool = False
    """Like a GET, the request changes nothing, so the client may repeat it."""


class Permission(Struct, frozen=True):
    """Who may call an operation. An administrator may call all of them."""

    role: Literal["user", "owner", "admin"]
    """`user` is any authenticated caller, and `owner` is the owner of the request's job."""
    action: str = ""
    """Completes the error message "Only an administrator may ..."."""


class Operation[Reply](Struct):
    """A request. A subclass declares its parameters as fields, and its reply type as the type argument."""

    route: ClassVar[Route]
    permission: ClassVar[Permission]

    def validate(self) -> Self:
        """Return the request with its arguments converted to their declared types, or raise InvalidInput."""
        return validate_struct("", self, type(self))

    @classmethod
    def get_reply_type(cls) -> object:
        return get_args(cls.__orig_bases__[0])[0]  # type: ignore[attr-defined]
