"""Runs compiled calls on the CPU's threads, with no Python between them."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import joblib
import numpy as np
import torch
from llvmlite import ir

from rayloom.compute import cpu
from rayloom.compute.emitter import LONG

_TICKET, _FINISHED = 8, 24  # where the two shared counters lie among the words, each on its own cache line


class Call(NamedTuple):
    address: int
    words: Sequence[int]
    part: int
    parts: int


@functools.cache
def count() -> int:
    """Threads to use: the cores that affinity and quotas allow, or OMP_NUM_THREADS if that is fewer."""
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    return min(joblib.cpu_count(), int(wanted) if wanted.isdecimal() and int(wanted) else 2**16)


@functools.cache
def pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count(), thread_name_prefix="rayloom")


if os.name == "posix":
    os.register_at_fork(after_in_child=pool.cache_clear)  # its threads stay behind


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Keeps PyTorch to one thread: after each operation its others spin, on cores that ours need."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def side_by_side(function: Callable[[Any], Any], items: Sequence[Any], *, workers: int) -> list[Any]:
    """For work in PyTorch, within `exclusive`: each item gets one thread, which does not spin when it is done."""

    def alone(item: Any) -> Any:
        torch.set_num_threads(1)  # each thread has its own count
        return function(item)

    return list(pool().map(alone, items) if workers > 1 else map(function, items))


def _worker_module() -> ir.Module:
    """entry(words, is_caller, _) takes numbered tasks in order, each once the earlier phases have finished.

    A thread holds no task while it waits, so if another program then takes its core, the others go on without it.
    """
    module = ir.Module()
    function = ir.Function(module, cpu.ENTRY, "entry")
    words, is_caller, _ = function.args
    start, take, claim, work, call, finish, leave = (function.append_basic_block() for _ in range(7))
    code = ir.IRBuilder(start)

    def read(pointer: ir.Value, index: ir.Value, columns: int) -> list[ir.Value]:
        row = code.gep(pointer, [code.mul(index, LONG(columns))])
        return [code.load(code.gep(row, [LONG(column)])) for column in range(columns)]

    def wait_for(finished: ir.Value) -> None:
        check, pause, ready = (function.append_basic_block() for _ in range(3))
        code.branch(check)
        code.position_at_end(check)
        seen = code.load_atomic(code.gep(words, [LONG(_FINISHED)]), "acquire", 8)
        code.cbranch(code.icmp_signed("<", seen, finished), pause, ready)
        code.position_at_end(pause)
        code.call(code.inttoptr(give_way, ir.FunctionType(ir.VoidType(), []).as_pointer()), [])
        code.branch(check)
        code.position_at_end(ready)

    tasks, calls, task_count, tickets, give_way = read(words, LONG(0), 5)
    tasks, calls = (code.inttoptr(address, LONG.as_pointer()) for address in (tasks, calls))
    cursor = code.alloca(LONG)
    code.branch(take)

    code.position_at_end(take)
    ticket = code.load_atomic(code.gep(words, [LONG(_TICKET)]), "monotonic", 8)
    code.cbranch(code.icmp_signed("<", ticket, tickets), claim, leave)

    code.position_at_end(claim)
    task = code.urem(ticket, task_count)
    first, end, earlier = read(tasks, task, 3)
    wait_for(code.add(code.sub(ticket, task), earlier))
    claimed = code.cmpxchg(code.gep(words, [LONG(_TICKET)]), ticket, code.add(ticket, LONG(1)), "monotonic")
    code.cbranch(code.extract_value(claimed, 1), work, take)

    code.position_at_end(work)
    code.store(first, cursor)
    code.branch(call)

    code.position_at_end(call)
    address, arguments, part, parts = read(calls, code.load(cursor), 4)
    code.call(code.inttoptr(address, cpu.ENTRY.as_pointer()), [code.inttoptr(arguments, words.type), part, parts])
    code.store(code.add(code.load(cursor), LONG(1)), cursor)
    code.cbranch(code.icmp_signed("<", code.load(cursor), end), call, finish)

    code.position_at_end(finish)
    code.atomic_rmw("add", code.gep(words, [LONG(_FINISHED)]), LONG(1), "release")
    code.branch(take)

    code.position_at_end(leave)
    wait_for(code.mul(tickets, is_caller))
    code.ret_void()
    return module


@functools.cache
def _worker() -> tuple[Callable[[int, int, int], None], int]:
    address = cpu.load("worker", (), lambda: cpu.optimised(_worker_module(), cpu.host()))
    give_way = ctypes.CDLL("kernel32").SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield
    entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    return entry(address), ctypes.cast(give_way, ctypes.c_void_p).value or 0


class Program:
    """Phases run one after another, a phase's tasks in parallel, and a task's calls in order on one thread."""

    def __init__(self, phases: Sequence[Sequence[Sequence[Call]]]) -> None:
        tasks: list[tuple[int, int, int]] = []
        calls: list[Call] = []
        for phase in phases:
            earlier = len(tasks)
            for task in phase:
                tasks.append((len(calls), len(calls) + len(task), earlier))
                calls += task
        self._words = [np.array(call.words, np.int64) for call in calls]
        rows = [(c.address, words.ctypes.data, c.part, c.parts) for c, words in zip(calls, self._words, strict=True)]
        self._tasks, self._calls = np.array(tasks, np.int64), np.array(rows, np.int64)
        self._helpers = min(count(), max(map(len, phases), default=1)) - 1
        self._entry, self._give_way = _worker()

    def run(self, times: int = 1) -> None:
        words = np.zeros(_FINISHED + 8, np.int64)  # new each time: a helper may wake after the work is done
        task_count = len(self._tasks)
        words[:5] = self._tasks.ctypes.data, self._calls.ctypes.data, task_count, task_count * times, self._give_way
        try:
            for _ in range(self._helpers):
                pool().submit(self._work, words, False)
        finally:  # even after Ctrl-C, no helper may outlive the tensors
            self._work(words, True)

    def _work(self, words: np.ndarray, is_caller: bool) -> None:
        self._entry(words.ctypes.data, is_caller, 0)
