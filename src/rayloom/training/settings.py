"""A method's settings: numbers with names, ranges and one line of help."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from rayloom.errors import RayloomError


def setting(default: Any, low: float, high: float, meaning: str, *, multiple: int = 1) -> Any:
    """A dataclass field. Its type is that of `default`, int or float."""
    return dataclasses.field(default=default, metadata={"range": (low, high), "meaning": meaning, "multiple": multiple})


def checked(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """`values`, which may be text, as numbers that the settings class `kind` accepts."""
    fields = {field.name: field for field in dataclasses.fields(kind)}
    if unknown := values.keys() - fields.keys():
        raise RayloomError(f"there is no setting {min(unknown)!r}; choose from {', '.join(fields)}")
    return {name: _number(fields[name], value) for name, value in values.items()}


def _number(field: dataclasses.Field[Any], value: Any) -> float:
    (low, high), multiple, whole = field.metadata["range"], field.metadata["multiple"], isinstance(field.default, int)
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = float("nan")
    if not low <= number <= high or (whole and number % multiple):
        kind = f"a multiple of {multiple}" if multiple > 1 else "a whole number" if whole else "a number"
        raise RayloomError(f"the setting {field.name} cannot be {value!r}; choose {kind} from {low} to {high}")
    return int(number) if whole else number
