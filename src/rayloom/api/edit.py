"""Editing by a recipe: a TOML file that names a scene and lists steps."""

import functools
import os
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rayloom.api.models import Device, load
from rayloom.api.moments import still
from rayloom.api.requests import check_model_output
from rayloom.compute import threads
from rayloom.editing.edit import Edit, rotation
from rayloom.editing.parts import MAX_PARTS
from rayloom.errors import RayloomError
from rayloom.files import FilePath
from rayloom.geometry.boxes import Box
from rayloom.scene.scene import Scene

_MOST_BYTES, _MOST_STEPS = 2**20, 4 * MAX_PARTS
_MOTION = ("shift", "turn", "scale", "about")
_STEPS = {  # the keys that each must have, and those that it may
    "crop": (("box",), ()),
    "delete": (("box",), ()),
    "move": ((), ("box", *_MOTION)),
    "copy": ((), ("box", *_MOTION)),
    "add": (("scene",), ("time", "box", *_MOTION)),
    "place": (("scene", "at", "size"), ("time", "box", "heading")),
}

Table = Mapping[str, Any]
Opener = Callable[[Table], Edit]


def _checked(table: Any, what: str, needed: tuple[str, ...], optional: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise RayloomError(f"{what} is no table; give it {', '.join((*needed, *optional))}")
    if unknown := table.keys() - {*needed, *optional}:
        raise RayloomError(f"{what} has no key {min(unknown)!r}; choose from {', '.join((*needed, *optional))}")
    if missing := [key for key in needed if key not in table]:
        raise RayloomError(f"{what} needs the key {missing[0]!r}; add it")
    return dict(table)


def _box(table: Any) -> Box:
    keys = _checked(table, "a box", ("centre", "size"), ("turn",))
    return Box(keys["centre"], keys["size"], rotation(keys.get("turn", (0, 0, 0))))


def _apply(edit: Edit, step: Any, open_scene: Opener) -> Edit:
    if not isinstance(step, dict) or (action := step.get("do")) not in list(_STEPS):
        raise RayloomError(f'it needs a key do = "..."; choose from {", ".join(_STEPS)}')
    needed, optional = _STEPS[step["do"]]
    keys = _checked(step, step["do"], ("do", *needed), optional)
    box = _box(keys["box"]) if "box" in keys else None
    options = {name: value for name, value in keys.items() if name not in ("do", "box", "scene", "time")}
    if "scene" not in keys:
        return getattr(edit, str(action))(box, **options)
    other = open_scene(keys) if box is None else open_scene(keys).crop(box)
    if action == "place":
        return edit.place(other, **options)
    return edit.add(other.move(**options if box is None else {"about": box.centre} | options))


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise RayloomError(f"{path}: is too large for a recipe; give a TOML file of at most 1 MB")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise RayloomError(f"{path}: cannot be read ({error.strerror}); check the path") from error
    except UnicodeDecodeError as error:
        raise RayloomError(f"{path}: is not UTF-8 text; save the recipe as UTF-8") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        remedy = "put a path with backslashes in 'single quotes'" if b"\\" in data else "correct that place"
        raise RayloomError(f"{path}: is not valid TOML ({error}); {remedy}") from error


def edit(recipe: FilePath, *, device: Device = None, output: FilePath | None = None, force: bool = False) -> Scene:
    """Follows a recipe, whose paths start from its own folder. `Edit` has the same steps for Python.

    Args:
        output: where to save the result, which holds all that it needs of the other scenes.
        force: replace an existing output.
    """
    path, keys = Path(recipe), _read(Path(recipe))
    if output is not None:
        check_model_output(Path(output), force=force)

    @functools.cache
    def opened(model: Path, time: float | None) -> Edit:
        if output is not None and Path(output).exists() and model.exists() and model.samefile(output):
            raise RayloomError(
                f"{output} is one of its own scenes, and the edit cannot replace it; choose another name"
            )
        return Edit(still(load(model, device=device), time))

    def open_scene(table: Table) -> Edit:
        name, time = table["scene"], table.get("time")
        if not isinstance(name, str) or "\0" in name or not isinstance(time, int | float | None):
            raise RayloomError('a scene is a path in quotes, and its time a number; write scene = "name.rayloom"')
        return opened(Path(os.path.normpath(path.parent / os.path.expanduser(name.replace("\\", "/")))), time)  # noqa: PTH111

    where = ""
    with threads.exclusive():
        try:
            steps = _checked(keys, "a recipe", ("scene",), ("time", "step")).get("step", [])
            if not isinstance(steps, list) or len(steps) > _MOST_STEPS:
                raise RayloomError(f"a recipe has up to {_MOST_STEPS} steps; begin each with [[step]]")
            result = open_scene(keys)
            for number, step in enumerate(steps, 1):
                where = f"step {number}: "
                result = _apply(result, step, open_scene)
            where = ""
            scene = result.scene()
        except RayloomError as error:
            raise RayloomError(f"{path}: {where}{error}") from error
    if output is not None:
        scene.save(output)
    return scene
