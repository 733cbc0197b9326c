"""How long jobs report where they are, and a bar that shows it."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from rayloom.launch import processes

log = logging.getLogger("rayloom")  # notes about what was skipped or assumed

_REDRAW_SECONDS, _LOG_LINE_SECONDS = 0.2, 5.0


class Status(NamedTuple):
    task: str
    done: float  # from 0 to 1
    detail: str = ""
    seconds_left: float | None = None  # where the task knows better than its pace so far
    figures: Mapping[str, float] | None = None  # of training: its steps, its PSNR, and counts for each ray


Progress = Callable[[Status], None]


def silent(status: Status) -> None:
    """The `Progress` that shows nothing."""


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """A `Progress` that draws on standard error: bars on a terminal, and otherwise a line now and then."""
    from rich.console import Console
    from rich.progress import BarColumn, TextColumn
    from rich.progress import Progress as Bars

    console = Console(stderr=True, quiet=processes().rank > 0)
    name, state = (TextColumn(text, markup=False) for text in ("{task.description:<10}", "{task.fields[state]}"))
    # Without a drawing thread, which would take time from the work.
    bars = Bars(name, BarColumn(24), state, console=console, auto_refresh=False, disable=not console.is_terminal)
    tasks, shown, pause = {}, 0.0, _REDRAW_SECONDS if console.is_terminal else _LOG_LINE_SECONDS

    def report(status: Status) -> None:
        nonlocal shown
        now = time.monotonic()
        if status.task not in tasks:
            tasks[status.task], shown = (bars.add_task(status.task, total=1, state=""), now, status.done), now
        elif now - shown < pause and (status.done < 1 or not (console.is_terminal or status.seconds_left == 0)):
            return
        (task, began, first), shown = tasks[status.task], now
        left = status.seconds_left
        if left is None and status.done > first:
            left = (now - began) * (1 - status.done) / (status.done - first)
        parts = [f"{min(status.done, 1):4.0%}", status.detail, f"{left:.0f} s left" if left and status.done < 1 else ""]
        state = "  ".join(filter(None, parts))
        bars.update(task, completed=status.done, state=state, refresh=True)
        if not console.is_terminal and now > began:
            console.out(f"{status.task:<10} {state}", highlight=False)

    if console.is_terminal:
        with bars:
            yield report
    else:
        yield report
