"""Writing files so that a crash or a full disk never damages what was there."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rayloom.errors import RayloomError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary name, which becomes `path` once the block has written it whole."""
    target = Path(os.path.realpath(path))  # write through a link, not over it
    temporary = target.parent / f".{uuid.uuid4().hex[:12]}.partial"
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
