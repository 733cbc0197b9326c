"""Several processes that do one job, as torchrun starts them. A team of one needs no network, and does nothing."""

import atexit
import functools
import os
import socket
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from rayloom.errors import RayloomError
from rayloom.launch import processes

How = Literal["sum", "max", "mean"]

_RESULT, _REFUSAL = b"+", b"-"


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # Gloo's failures have no type of their own
        raise RayloomError("another process has ended or cannot be reached; start all again, with --resume") from error


@dataclass(frozen=True)
class Team:
    """All of its processes must make the same calls in the same order. The first one leads, and alone writes files."""

    rank: int = 0
    size: int = 1
    machines: int = 1
    host_group: Any = None
    gpu_group: Any = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> int:
        return -(-count // self.size)

    def combine(self, values: Tensor, how: How = "sum") -> Tensor:
        """In place; all get the same result."""
        if self.size == 1 or not values.numel():
            return values
        group, operation = self.gpu_group if values.is_cuda else self.host_group, "MAX" if how == "max" else "SUM"
        with _talking():
            plain = values.view(torch.uint8) if values.dtype == torch.bool else values
            dist.all_reduce(plain, getattr(dist.ReduceOp, operation), group)
        return values.div_(self.size) if how == "mean" else values

    def numbers(self, *values: float, how: How = "sum") -> list[float]:
        return self.combine(torch.tensor(values, dtype=torch.float64), how).tolist()

    def joined(self, rows: Tensor) -> Tensor:
        """Everyone's rows, in the order of their ranks."""
        if self.size == 1:
            return rows
        counts = [int(count) for count in self.numbers(*(len(rows) * (rank == self.rank) for rank in range(self.size)))]
        whole = rows.new_zeros(sum(counts), *rows.shape[1:])
        whole.split(counts)[self.rank].copy_(rows)
        return self.combine(whole)

    def agrees_on(self, *facts: object) -> bool:
        digest = zlib.crc32(repr(facts).encode())
        return self.numbers(digest, -digest, how="max") == [digest, -digest]

    def send(self, data: bytes, rank: int = 0) -> None:
        with _talking():
            dist.send(torch.tensor([len(data)]), rank, self.host_group)
            dist.send(torch.frombuffer(bytearray(data), dtype=torch.uint8), rank, self.host_group)

    def receive(self, rank: int = 0) -> bytes:
        with _talking():
            dist.recv(length := torch.tensor([0]), rank, self.host_group)
            dist.recv(data := torch.empty(int(length), dtype=torch.uint8), rank, self.host_group)
        return data.numpy().tobytes()

    def led(self, work: Callable[[], bytes | None]) -> bytes:
        """Only the leader does the work. The others wait, and get its result or its refusal."""
        if not self.leads:
            if (message := self.receive())[:1] == _REFUSAL:
                raise RayloomError(os.fsdecode(message[1:]))
            return message[1:]
        try:
            result = work() or b""
        except RayloomError as error:
            self._tell_all(_REFUSAL + os.fsencode(str(error)))
            raise
        self._tell_all(_RESULT + result)
        return result

    def leader_first[Result](self, work: Callable[[], Result]) -> Result:
        """For work that the others then find done, in a cache."""
        results: list[Result] = []
        self.led(lambda: results.append(work()))
        return results[0] if results else work()

    def _tell_all(self, message: bytes) -> None:
        for rank in range(1, self.size):
            self.send(message, rank)

    @contextmanager
    def leaders_file(self, choose: Callable[[], Path | None]) -> Iterator[Path | None]:
        """The file that the leader chooses. The others may not share its disk, and get a copy of the same name."""
        name = os.fsdecode(self.led(lambda: os.fsencode(choose() or "")))
        if not name or self.size == 1:
            yield Path(name) if name else None
            return
        data = self.led(Path(name).read_bytes)
        with tempfile.TemporaryDirectory() as folder:
            if not self.leads:
                (Path(folder) / Path(name).name).write_bytes(data)
            del data
            yield Path(name) if self.leads else Path(folder) / Path(name).name


SOLO = Team()


def own_device(name: str | torch.device | None) -> str | torch.device | None:
    """Unless a GPU is named by its number, each of a machine's processes takes its own."""
    if processes().size > 1 and name in (None, "cuda") and torch.cuda.is_available():
        return f"cuda:{processes().local_rank}"
    return name


@functools.cache
def join(device: torch.device) -> Team:
    """The processes that torchrun started, if it did. NCCL joins GPUs, unless some of them share one."""
    rank, size, local_rank, local_size = processes()
    if size == 1:
        return SOLO
    if local_size == size:  # nobody else has to reach them
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, socket.if_indextoname(1))
    with _talking():
        if not dist.is_initialized():
            dist.init_process_group("gloo")
            atexit.register(dist.destroy_process_group)
        host_group = dist.new_group(backend="gloo")
    team = Team(rank, size, max(size // local_size, 1), host_group, host_group)
    if team.numbers(device.type == "cuda" and device.index == local_rank) != [size]:
        return team
    torch.cuda.set_device(device)
    return Team(rank, size, team.machines, host_group, dist.new_group(backend="nccl"))
