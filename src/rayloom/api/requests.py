"""What `train` and `fit` are asked for alike, and how they end early."""

import operator
import os
from pathlib import Path

from rayloom.errors import RayloomError
from rayloom.files import check_free
from rayloom.scene.scene import Scene
from rayloom.training.stages import MAX_SEED, Budget


class Interrupted(KeyboardInterrupt):
    """Ctrl-C ended training early. `scene` is usable."""

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self.scene = scene


def checked_budget(seconds: float | None, steps: int | None) -> Budget | None:
    if (seconds, steps) == (None, None):
        return None
    return Budget(None if seconds is None else float(seconds), None if steps is None else operator.index(steps))


def checked_seed(seed: int) -> int:
    if not 0 <= (seed := operator.index(seed)) <= MAX_SEED:
        raise RayloomError(f"the seed cannot be {seed}; choose a whole number from 0 to {MAX_SEED}")
    return seed


def wants_paper(preset: str | None) -> bool:
    if preset not in (None, "paper"):
        raise RayloomError(f"there is no preset {preset!r}; choose paper, or none")
    return preset is not None


def check_model_output(model: Path, *, force: bool, source: Path | None = None) -> None:
    if source and os.path.exists(model) and os.path.exists(source) and model.samefile(source):  # noqa: PTH110
        raise RayloomError(f"{model}: is the input itself, which a model cannot replace; choose another name")
    check_free(model, force=force)
    if model.is_dir():
        raise RayloomError(f"{model}: is a folder; name a file, such as scene.rayloom")
