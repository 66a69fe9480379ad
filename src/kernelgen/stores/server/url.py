"""Reads a server's URL without ever quoting its password."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from kernelgen.stores.base import import_extra

_TIMEOUT_SECONDS = 30
_MALFORMED = (
    "the server's url is malformed. Its form is redis://user:password@host:port/database?option="
    "value, and a password must be escaped, as by urllib.parse.quote(password, safe='')"
)
_ANSWERS = {"yes": True, "true": True, "1": True, "no": False, "false": False, "0": False}


@dataclass(frozen=True)
class Url:
    address: str  # is safe to show
    persist: bool
    pool: Any = field(repr=False)  # makes redis-py's connections

    @classmethod
    def parse(cls, text: str) -> "Url":
        redis = import_extra("redis", "ps", "the PS backend")
        options = None
        with suppress(ValueError):  # it quotes what it took for a port or an address
            if not _splits_password(text):
                options = redis.connection.parse_url(text)
        if options is None:
            raise ValueError(_MALFORMED)
        if (persist := _ANSWERS.get(options.pop("persist", "yes").strip().lower())) is None:
            raise ValueError("the option persist in the server's url must be yes or no")
        timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _TIMEOUT_SECONDS)
        # A URL that other clients share may set these too.
        fixed: dict[str, Any] = dict.fromkeys(("client_name", "max_connections"))
        fixed |= {"protocol": 2, "decode_responses": False}
        pool, parts = redis.ConnectionPool(**timeouts | options | fixed), urlsplit(text)
        if parts.scheme != "unix" and parts.path.strip("/") and "db" not in options:
            raise ValueError("the database in the server's url must be a number")
        try:
            pool.make_connection()
        except TypeError as error:
            problem = f"the server's url has an unknown option: {error}"
        else:
            return cls(parts.netloc.rpartition("@")[2] + parts.path, persist, pool)
        raise ValueError(_MALFORMED if "@" in parts.query else problem)


def _splits_password(text: str) -> bool:
    """Whether a `/`, `?` or `#` seems to have ended the host's part within a password."""
    parts = urlsplit(text)
    if parts.scheme == "unix":  # a socket's path may have any character
        return bool(parts.netloc.rpartition("@")[2])
    option_names = [option.partition("=")[0] for option in parts.query.split("&")]
    return "@" in "".join([parts.path, parts.fragment, *option_names])
