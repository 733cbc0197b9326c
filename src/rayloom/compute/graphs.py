"""Launches, and graphs that replay many of them without Python: a CUDA graph, or a program for CPU threads."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from rayloom.compute import cuda, threads


class Launch(NamedTuple):
    """One call of compiled code, in `parts` pieces on the CPU or as many blocks in CUDA."""

    device: torch.device
    code: Any
    words: list[int]
    parts: int
    arguments: Any  # keeps the tensors behind `words` alive


_Branches = list[list[Launch]]
_recording: ContextVar[list[Launch | _Branches] | None] = ContextVar("recording", default=None)


def _launches_of(function: Callable[..., object], *arguments: Any) -> list[Launch | _Branches]:
    steps: list[Launch | _Branches] = []
    token = _recording.set(steps)
    try:
        function(*arguments)
    finally:
        _recording.reset(token)
    return steps


def _in_order(steps: Iterable[Launch | _Branches]) -> list[Launch]:
    return [launch for s in steps for branch in ([[s]] if isinstance(s, Launch) else s) for launch in branch]


def _tasks(step: Launch | _Branches) -> list[list[threads.Call]]:
    if isinstance(step, Launch):
        return [[threads.Call(step.code, step.words, part, step.parts)] for part in range(step.parts)]
    return [[threads.Call(launch.code, launch.words, 0, 1) for launch in branch] for branch in step if branch]


def submit(step: Launch | _Branches) -> None:
    """Adds to the graph that is being recorded, or else runs now."""
    if (steps := _recording.get()) is not None:
        steps.append(step)
    elif (launches := _in_order([step])) and launches[0].device.type == "cpu":
        threads.Program([_tasks(step)]).run()
    else:
        _queue(launches)


def _queue(launches: list[Launch]) -> None:
    for launch in launches:
        launch.code.launch(launch.words, launch.parts)


def each[Item](items: Iterable[Item], launch: Callable[[Item], object]) -> None:
    """Calls `launch` for each item; no two items may write the same memory.

    On the CPU, all of an item's kernels run on one thread, beside the other items'. Its data then stays in that
    core's cache, and `accumulate` needs no atomics. Only kernel launches keep their place in the order.
    """
    submit([_in_order(_launches_of(launch, item)) for item in items])


class Graph:
    """The kernels that `launch` launches, compiled now and run by `replay`.

    Tensors are bound by address and numbers by value, so whatever changes between replays must be in a tensor.
    """

    def __init__(self, launch: Callable[[], object]) -> None:
        steps = _launches_of(launch)
        self.launches = _in_order(steps)
        device = self.launches[0].device
        self._program = threads.Program([_tasks(step) for step in steps]) if device.type == "cpu" else None
        if self._program is None:
            self._replay = cuda.capture(lambda: _queue(self.launches), device)

    def replay(self, times: int = 1) -> None:
        if self._program is not None:
            self._program.run(times)
        else:
            for _ in range(times):
                self._replay()


def repeater(launch: Callable[[], object], *, record: bool) -> Callable[[int], None]:
    """A function that does the work of `launch` a given number of times: through a graph, if it can be recorded."""

    def repeat(times: int) -> None:
        for _ in range(times):
            launch()

    return Graph(launch).replay if record else repeat
