"""The one file format: safetensors, with a JSON description in its metadata. It holds no pickle and no path."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from rayloom.errors import RayloomError
from rayloom.files import replacing

FORMAT_VERSION = 1


class Contents(NamedTuple):
    description: dict[str, Any]
    tensors: dict[str, Tensor]


def _checksum(description: str, tensors: Mapping[str, Tensor]) -> str:
    checksum = zlib.crc32(description.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def write(path: Path, contents: Contents) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in contents.tensors.items()}
    text = json.dumps(contents.description)
    metadata = {"rayloom_format": str(FORMAT_VERSION), "description": text, "crc32": _checksum(text, tensors)}
    with replacing(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(tensors, metadata))


@contextmanager
def understanding(path: Path) -> Iterator[None]:
    """Turns a failure to make sense of the file's contents into one line."""
    try:
        yield
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        cause = " ".join(str(error).split())
        raise RayloomError(f"{path}: is damaged, or not a Rayloom file ({cause}); copy or train it again") from error
    except OSError as error:
        raise RayloomError(f"{path}: cannot be read ({error.strerror or error}); check the path") from error


def is_model(path: Path) -> bool:
    """Whatever it is called."""
    with suppress(OSError, safetensors.SafetensorError):
        if path.is_file():
            with safetensors.safe_open(path, "pt") as file:
                return "rayloom_format" in (file.metadata() or {})
    return False


def read(path: Path) -> Contents:
    """The tensors are on the CPU."""
    with understanding(path):
        if not path.is_file():
            cause = "is not a file" if path.exists() else "does not exist"
            raise RayloomError(f"{path}: {cause}; give a model that rayloom train wrote")
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if (version := int(metadata["rayloom_format"])) > FORMAT_VERSION:
                raise RayloomError(f"{path}: has format {version}, from a newer Rayloom; upgrade to open it")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if _checksum(metadata["description"], tensors) != metadata["crc32"]:
            raise ValueError("its checksum is wrong")
        return Contents(json.loads(metadata["description"]), tensors)


def expect(tensors: Mapping[str, Tensor], name: str, *shape: int) -> Tensor:
    """Kernels do not check indices, so every stored tensor that one reads passes through here."""
    if tensors[name].shape != shape:
        raise ValueError(f"{name} has the shape {tuple(tensors[name].shape)} where {shape} belongs")
    return tensors[name]
