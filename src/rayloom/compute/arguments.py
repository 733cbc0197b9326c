"""A launch's arguments as 64-bit words, beside the signature that tells compiled code how to read them."""

import math
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from rayloom.compute.emitter import Layout
from rayloom.compute.language import Function

type Signature = Any  # a Layout, Lanes, Constant, Record or Function, or one of int, float and None


@dataclass(frozen=True)
class Constant:
    """An integer argument that is compiled into the kernel, so that loops over it unroll."""

    value: int


class Lanes(NamedTuple):
    """A vector that is passed by value."""

    length: int
    is_float: bool


class Record(NamedTuple):
    kind: type
    fields: tuple[Signature, ...]


class Prepared:
    """A large record that is passed to many launches, and so is flattened only once."""

    def __init__(self, argument: Any) -> None:
        self.argument, self.words, self.devices = argument, list[int](), set[torch.device]()
        self.signature = flatten(argument, self.words, self.devices)


def flatten(argument: Any, words: list[int], devices: set[torch.device]) -> Signature:
    """Appends the argument's words, and notes where its tensors are. Booleans, functions and None are compiled in."""
    if isinstance(argument, tuple):
        return Record(type(argument), tuple([flatten(field, words, devices) for field in argument]))
    if isinstance(argument, np.ndarray):
        code = "f" if argument.dtype.kind == "f" else "i"
        words += argument.astype(code, copy=False).view("i").tolist()
        return Lanes(len(argument), code == "f")
    if isinstance(argument, torch.Tensor):
        if not argument.is_contiguous() or argument.dim() not in (1, 2):
            raise ValueError(f"kernels take contiguous tensors of one or two dimensions, not {tuple(argument.shape)}")
        words.append(argument.data_ptr())
        devices.add(argument.device)
        width = argument.shape[1] if argument.dim() == 2 else 0
        alignment = math.gcd(16, argument.itemsize * (width or 1), words[-1])
        return Layout(str(argument.dtype).removeprefix("torch."), width, alignment)
    if isinstance(argument, Prepared):
        words += argument.words
        devices |= argument.devices
        return argument.signature
    if argument is None or isinstance(argument, Constant | Function):
        return argument
    if isinstance(argument, bool):
        return Constant(argument)
    if isinstance(argument, int):
        words.append(argument)
        return int
    words.append(struct.unpack("i", struct.pack("f", argument))[0])
    return float


class Packed(NamedTuple):
    signature: Signature
    words: list[int]
    device: torch.device
    arguments: Any  # keeps the tensors behind `words` alive


def pack(name: str, over: int | torch.Tensor, *arguments: Any) -> Packed:
    """The arguments of a launch of `name`, after its span. A count stands for the span from zero."""
    words: list[int] = []
    devices: set[torch.device] = set()
    arguments = (over if isinstance(over, torch.Tensor) else (0, over), *arguments)
    signature = flatten(arguments, words, devices)
    if len(devices) != 1:
        raise ValueError(f"{name} needs its tensors on one device, not {sorted(map(str, devices))}")
    return Packed(signature, words, devices.pop(), arguments)
