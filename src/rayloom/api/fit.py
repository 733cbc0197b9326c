"""From an image, a mesh or a volume to a fitted scene."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from time import perf_counter

import torch

from rayloom.api.models import Device, choose_device
from rayloom.api.requests import Interrupted, check_model_output, checked_budget, checked_seed, wants_paper
from rayloom.api.signals import find_signal_method, find_source, joined_settings
from rayloom.compute import devices, threads
from rayloom.files import FilePath
from rayloom.progress import Progress, Status, silent
from rayloom.scene.scene import History
from rayloom.signals.fitted import Fitted
from rayloom.signals.fitting import FitJob, SignalTrainer, Source
from rayloom.training.loop import Loop, deferred_interrupt
from rayloom.training.settings import checked
from rayloom.training.stages import Budget, Stage

_USUAL_SECONDS, _USUAL_PIXELS, _LEAST_SHARE = {"cpu": 20, "cuda": 5}, 4e6, 0.25


def fit(
    path: FilePath,
    *,
    method: str = "hash",
    seconds: float | None = None,
    steps: int | None = None,
    preset: str | None = None,
    settings: Mapping[str, float | str] | None = None,
    seed: int = 0,
    device: Device = None,
    output: FilePath | None = None,
    force: bool = False,
    progress: Progress = silent,
) -> Fitted:
    """Fits an image, the signed distance to a mesh, or the light in a grid of densities, as the suffix says.

    Args:
        method: "hash", "frequency", "nglod" or "acorn".
        seconds, steps: the budget. Seconds count optimisation, and the sampling of a mesh.
        preset: "paper" puts the settings of the method's paper in place of the defaults.
        settings: changes to either.
        output: where to save the model.
        force: replace an existing output.

    Returns:
        A `FittedImage`, a `FittedShape` or a `FittedVolume`. Its `score` holds its `psnr`, or its `iou`.

    Raises:
        RayloomError: for bad input; `DivergedError`, if training fails.
        Interrupted: after Ctrl-C. An unfinished scene is saved, but does not replace a file.
    """
    reader, where, seed = find_source(Path(path)), choose_device(device), checked_seed(seed)
    chosen, budget = find_signal_method(method, reader.kind), checked_budget(seconds, steps)
    kind = joined_settings(chosen.settings, reader.settings)
    changes = checked(kind, {**(chosen.paper[reader.kind] if wants_paper(preset) else {}), **(settings or {})})
    if output is not None:
        check_model_output(Path(output), force=force, source=Path(path))

    with threads.exclusive():
        progress(Status("preparing", 0, "the first run compiles kernels"))
        source = reader(Path(path), where)
        job = FitJob(source, budget or _default_budget(source), seed)
        values = kind(**{**chosen.defaults(job), **source.defaults(job), **changes})
        began = perf_counter()
        source.prepare(values, seed)
        sampling = perf_counter() - began
        regressor = chosen.create(values, source, torch.Generator().manual_seed(seed))
        scene = source.scene(regressor, History(method, dataclasses.asdict(values), [], altered=True))
        left = job.budget.seconds and Budget(max(job.budget.seconds - sampling, _LEAST_SHARE * job.budget.seconds))
        # A noisy or a flat signal's error need not fall.
        loop = Loop(scene, [Stage(1, lambda: SignalTrainer(regressor, values, job), refines=True)], left or job.budget)
        progress(Status("preparing", 1))
        with deferred_interrupt() as stop:
            loop.run(
                stop, lambda: None, lambda status: progress(status._replace(detail=f"{scene.history.steps} steps"))
            )
            del loop
            scene.history.seconds += sampling
            scene.score = source.score(scene) if scene.history.finished else {}
            scene.contents()  # raises if a value is not finite
            if output is not None and (scene.history.finished or not Path(output).exists()):
                scene.save(output)
    if not scene.history.finished:
        raise Interrupted(scene)
    return scene


def _default_budget(source: Source) -> Budget:
    pixels = source.resolution**2 * source.domain.extent[1] if source.kind == "image" else _USUAL_PIXELS
    usual = _USUAL_SECONDS["cuda" if devices.is_gpu(source.device) else "cpu"]
    return Budget(seconds=round(usual * max((pixels / _USUAL_PIXELS) ** 0.5, 0.25)))
