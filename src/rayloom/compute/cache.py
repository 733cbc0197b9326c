"""Compiled code on disk, under a digest of everything that went into it."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rayloom.collector import without_collection
from rayloom.compute.arguments import Record
from rayloom.compute.language import Function
from rayloom.errors import RayloomError
from rayloom.files import replacing

_CHECKSUM_BYTES = 32


def directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rayloom"
    return Path(os.environ.get("RAYLOOM_CACHE") or default)


@functools.cache
def version(package: str) -> str:
    return importlib.metadata.version(package)


@functools.cache
def _compiler_digest() -> str:
    return hashlib.sha256(
        b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    ).hexdigest()


def describe(value: Any) -> str:
    """Text that changes when a function does, or any function, record or constant that it names."""
    if isinstance(value, Function):
        code, scope = value.source.__code__, value.source.__globals__
        named = [describe(scope[name]) for name in code.co_names if name in scope]
        return repr((code.co_code, code.co_consts, code.co_names, named))
    if isinstance(value, Record):
        return repr((describe(value.kind), [describe(field) for field in value.fields]))
    return repr((value.__name__, getattr(value, "_fields", None)) if callable(value) else value)


def cached(name: str, inputs: tuple[Any, ...], build: Callable[[], bytes]) -> bytes:
    digest = hashlib.sha256(repr((_compiler_digest(), [describe(value) for value in inputs])).encode()).hexdigest()
    path = directory() / f"{name}-{digest[:24]}"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_CHECKSUM_BYTES:]).digest() == stored[:_CHECKSUM_BYTES]:
            return stored[_CHECKSUM_BYTES:]
    with without_collection():
        code = build()
    with contextlib.suppress(RayloomError), replacing(path) as temporary:  # a read-only home only costs time
        temporary.write_bytes(hashlib.sha256(code).digest() + code)
    return code
