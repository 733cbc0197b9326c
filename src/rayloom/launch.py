"""This process's place among those that torchrun started. Finding it needs no PyTorch, so `--help` stays quick."""

import os
from typing import NamedTuple


class Processes(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


def processes() -> Processes:
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    if not all(os.environ.get(name, "").isdecimal() for name in names):
        return Processes()
    return Processes(*(int(os.environ[name]) for name in names))
