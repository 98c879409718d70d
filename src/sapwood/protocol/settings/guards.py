"""Checks the settings that keep strangers out. A slip in one must not pass for a choice."""

import itertools
import os
import re
from collections.abc import Container

KEY_VARIABLES = {"api_key": "SAPWOOD_API_KEY", "admin_api_key": "SAPWOOD_ADMIN_API_KEY"}
MAX_KEYS = 1024

# What a shell, Kubernetes, Windows or a template should have replaced.
_PLACEHOLDER = re.compile(r"\$[A-Z_][A-Z0-9_]*|\$\{.*\}|\$\(.*\)|%\w+%|\{\{.*\}\}")
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s,*]+")
_HOST = re.compile(r"\*|\w[\w.-]*|\[?[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*\]?")


def keys_from_environment(given: Container[str]) -> dict[str, object]:
    """For the settings that are not `given`. Commas part the keys of tenants."""
    found: dict[str, object] = {}
    for name, variable in KEY_VARIABLES.items():
        if name in given or (text := os.environ.get(variable)) is None:
            continue
        if not text.strip():
            raise ValueError(f"{name}: {variable} is empty: give it a key, or unset it")
        found[name] = [*map(str.strip, text.split(","))] if name == "api_key" else text.strip()
    return found


def check_keys(keys: tuple[str, ...], admin_key: str | None) -> None:
    for name, given in ("api_key", keys), ("admin_api_key", [admin_key or ""]):
        if any(map(_PLACEHOLDER.fullmatch, given)):
            raise ValueError(f"{name}: is the name of a variable, which nothing has replaced")
    if any(key.lower() == "bearer" or key.endswith(",") for key in keys[:-1]):
        raise ValueError("api_key: give the keys alone, with no Bearer and no commas")
    if len(keys) > MAX_KEYS:
        raise ValueError(f"api_key: has {len(keys)} keys, but the limit is {MAX_KEYS}")
    if len(set(keys)) < len(keys):
        raise ValueError("api_key: lists a key twice: give each tenant its own")
    if len(keys) > 1 and admin_key in keys:
        raise ValueError("admin_api_key: is also a tenant's key: give it one of its own")


def check_hosts(hosts: tuple[str, ...]) -> None:
    for host in itertools.filterfalse(_HOST.fullmatch, hosts):
        raise ValueError(
            f"allowed_media_domains: {host!r} is not one host's name or address, nor *"
        )


def as_origin(text: str) -> str:
    """Spelled as a browser will send it."""
    origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", text.lower().rstrip("/"))
    if not _ORIGIN.fullmatch(origin):
        raise ValueError(f"allowed_origins: {text!r} is not like https://example.com:8000, nor *")
    return origin
