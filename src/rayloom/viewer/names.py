"""Names for what the viewer writes, which nothing else has."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rayloom.errors import RayloomError


@contextmanager
def claimed(folder: Path, title: str, suffix: str) -> Iterator[Path]:
    """Creates the first free TITLE-N, empty, so that not even another viewer can take the name meanwhile. If the block
    fails, no file is left."""
    stem = re.sub(r"\W+", "-", title).strip("-")[:50] or "video"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path = next(path for number in itertools.count(1) if _created(path := folder / f"{stem}-{number}{suffix}"))
    except OSError as error:
        raise RayloomError(f"{folder}: cannot be written ({error.strerror}); choose another with --videos") from error
    try:
        yield path
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def _created(path: Path) -> bool:
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
