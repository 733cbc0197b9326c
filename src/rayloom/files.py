"""Writing files so that a crash or a full disk never damages what was there."""

import os
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rayloom.errors import RayloomError

FilePath = str | os.PathLike[str]


def _target_and_prefix(path: Path) -> tuple[Path, str]:
    """The file to replace, which is never a link, and how its temporary names begin."""
    target = Path(os.path.realpath(path))
    return target, f".{zlib.crc32(os.fsencode(target.name)):08x}-"


def remove_leftovers(path: Path) -> None:
    """Of writes to `path` that were killed halfway."""
    target, prefix = _target_and_prefix(path)
    for leftover in target.parent.glob(f"{prefix}*.partial"):
        leftover.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary name, which becomes `path` once the block has written it whole."""
    target, prefix = _target_and_prefix(path)
    temporary = target.parent / f"{prefix}{uuid.uuid4().hex[:12]}.partial"
    try:
        if target.exists() and not target.is_file():  # a rename would replace a device such as /dev/null
            raise RayloomError(f"{path}: is not a regular file; choose another name")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            with temporary.open("r+b") as written:
                os.fsync(written.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise RayloomError(
            f"{path}: cannot be written ({error.strerror}); free space or choose another place"
        ) from error


def check_free(output: Path, *, force: bool) -> None:
    """Refuses to go on if `output` cannot be written, or holds anything that `force` does not allow replacing."""
    try:
        taken = any(output.iterdir()) if output.is_dir() else output.exists()
        folder = output if output.is_dir() else next(parent for parent in output.absolute().parents if parent.exists())
    except OSError as error:
        raise RayloomError(f"{output}: cannot be written ({error.strerror}); choose another place") from error
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise RayloomError(f"{output}: cannot be written ({folder} is no writable folder); choose another place")
    if taken and not force:
        raise RayloomError(f"{output}: already exists; choose another name, or replace it with --force")
