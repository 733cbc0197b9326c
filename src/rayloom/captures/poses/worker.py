"""Solving in a process of its own. COLMAP's mappers cannot be interrupted, log to the terminal, and abort on a failed
check; a process can be killed, silenced and outlived."""

import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rayloom.captures.poses.pairs import Pair
from rayloom.captures.poses.shots import Shot
from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Camera
from rayloom.progress import Progress, Status

# Not multiprocessing, which would run the caller's script a second time.
_COMMAND = (sys.executable, "-P", "-c", f"from {__name__} import serve; serve()")


@dataclass(frozen=True)
class Job:
    """`source` is for messages. Shots that were `filmed` follow each other closely, except at cuts."""

    source: Path
    shots: Sequence[Shot]
    scratch: Path
    threads: int
    filmed: bool = False


@dataclass(frozen=True)
class Solution:
    """Poses in a world of any origin, scale and orientation.

    Attributes:
        cameras: by the index of each registered shot, in order.
        error: the mean reprojection error, in the shots' own pixels.
        mended: where the first poses were torn.
        leaps: successive frames of a video that face very different ways.
    """

    cameras: dict[int, Camera]
    points: NDArray[np.float64]
    error: float
    attempts: int
    mended: list[Pair]
    leaps: list[Pair]


def solve_apart(job: Job, progress: Progress) -> Solution:
    log, order = job.scratch / "log.txt", job.scratch / "job.pickle"
    order.write_bytes(pickle.dumps(job))
    # COLMAP's own threads fill the cores; those of OpenMP and BLAS inside each of them would only spin.
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with (
        order.open("rb") as given,
        log.open("wb") as noise,
        subprocess.Popen(
            _COMMAND, stdin=given, stdout=subprocess.PIPE, stderr=noise, env=os.environ | environment
        ) as child,
    ):
        assert child.stdout
        try:
            while isinstance(message := pickle.load(child.stdout), Status):
                progress(message)
        except EOFError:
            last = log.read_text(errors="replace").strip().rpartition("\n")[2][-200:]
            message = RayloomError(
                f"{job.source}: COLMAP stopped with status {child.wait()} ({last}); "
                "check that memory and disk space are free, or use fewer images"
            )
        finally:
            child.kill()
    if isinstance(message, RayloomError):
        raise message
    return message


def serve() -> None:
    """The child's side: reads a job, and writes its progress and then a solution or an error."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the libraries print goes to the log
    import pycolmap

    from rayloom.captures.poses.solver import solve

    def send(message: object) -> None:
        pickle.dump(message, answers)
        answers.flush()  # fails, and so ends this process, once the parent has gone

    pycolmap.logging.logtostderr, pycolmap.logging.minloglevel = True, pycolmap.logging.Level.ERROR.value
    try:
        send(solve(pickle.load(sys.stdin.buffer), send))
    except RayloomError as error:
        send(error)
