"""Sorting rows by the network that each is for, so that many small networks run as one launch."""

from typing import NamedTuple

import torch
from torch import Tensor

from rayloom.compute import devices
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, claim, reserve, vector

_GPU_JOB_ROWS = 512  # enough to pay for loading a network's weights, and few enough to keep all blocks busy


class Groups(NamedTuple):
    """Each job in `span` is (network, first, end), and takes the rows `order[first:end]`.

    On the CPU a network has one job, and so one thread.
    """

    span: Buffer
    jobs: Buffer
    order: Buffer


Over = int | Tensor | Groups


def split(over: Over) -> tuple[int | Tensor, tuple[Tensor, Tensor] | None]:
    """A launch's span, and the tables of its jobs if it has any."""
    return (over.span, (over.jobs, over.order)) if isinstance(over, Groups) else (over, None)


class _Tally(NamedTuple):
    counts: Buffer
    firsts: Buffer
    ranks: Buffer  # of each row among its network's
    used: Buffer


@kernel
def clear_jobs(_: int, tally: _Tally, groups: Groups) -> None:
    tally.used[1] = groups.span[1] = 0


@kernel
def count_rows(row: int, networks: Buffer, rows: Buffer, tally: _Tally) -> None:
    tally.ranks[row] = claim(tally.counts, networks[row if rows is None else rows[row]])


@kernel
def plan_jobs(network: int, longest: int, tally: _Tally, groups: Groups) -> None:
    count = tally.counts[network]
    if count > 0:
        tally.counts[network] = 0
        tally.firsts[network] = first = reserve(tally.used, count)
        top, end = first + 0, first + count
        while top < end:
            groups.jobs[reserve(groups.span, 1)] = vector(network, top, min(top + longest, end))
            top += longest


@kernel
def order_rows(row: int, networks: Buffer, rows: Buffer, tally: _Tally, order: Buffer) -> None:
    order[tally.firsts[networks[row if rows is None else rows[row]]] + tally.ranks[row]] = row


class Grouping:
    """A counting sort of up to `rows` rows among so many `networks`. It only launches kernels."""

    def __init__(self, networks: int, rows: int, device: torch.device) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        self.longest = _GPU_JOB_ROWS if devices.is_gpu(device) else max(rows, 1)
        self._tally = _Tally(zeros(networks), zeros(networks), zeros(rows), zeros(2))
        self.groups = Groups(zeros(2), zeros(networks + rows // self.longest, 3), zeros(rows))

    def sort(self, over: int | Tensor, networks: Tensor, rows: Tensor | None = None) -> Groups:
        """Row i is for network `networks[rows[i]]`, or without `rows` for `networks[i]`."""
        clear_jobs(1, self._tally, self.groups)
        count_rows(over, networks, rows, self._tally)
        plan_jobs(len(self._tally.counts), self.longest, self._tally, self.groups)
        order_rows(over, networks, rows, self._tally, self.groups.order)
        return self.groups
