"""The occupancy marcher as a sampler: renders any number of rays through a field."""

import math
import queue
from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from rayloom.compute import devices, graphs, threads
from rayloom.geometry.boxes import ENDLESS
from rayloom.geometry.rays import Rays
from rayloom.geometry.space import Space
from rayloom.scene.model_file import expect
from rayloom.scene.protocols import Field, Pixels
from rayloom.volume.marching import MAX_STEPS_ACROSS
from rayloom.volume.occupancy import Occupancy
from rayloom.volume.tracer import Tracer

_CUTOFF = 0.01
_MARGIN, _MEMORY = 1.15, 0.95

# The most samples that a ray gets in each round. A round costs a GPU more than a few wasted samples do.
_GPU_QUOTAS, _CPU_QUOTAS = (4, 4, 8, 16, 32, 64, 128), (3, 3, 4, 8, 16, 32, 64)

# Rays and samples at a time. Either holds the longest ray there can be.
_GPU_ROOM, _CPU_ROOM = (2**21, 10 * 2**20), (2**12, 2**17)
_DEVICE_BYTES_PER_SAMPLE = 1000  # a sample takes about 150, so this leaves most of a small GPU free


class _Worker:
    """One tracer with its graph. On the CPU it keeps to the thread that calls it."""

    def __init__(self, tracer: Tracer, *, recordable: bool) -> None:
        self.tracer, self._samples_per_ray, self._cropped = tracer, 0.0, False
        alone = (lambda: graphs.each([tracer], Tracer.trace)) if recordable else tracer.trace
        self._run = graphs.repeater(alone, record=recordable)

    def trace(self, rays: Rays, pixels: Pixels, first: int, end: int) -> None:
        """In parts that would have fitted lately. A part in which some rays found no room is traced again."""
        batch = self.tracer.batch
        if self._cropped and rays.span is None:
            batch.rays.span[:, 0], batch.rays.span[:, 1] = 0, ENDLESS
        self._cropped = rays.span is not None
        while first < end:
            parts = math.ceil((end - first) * self._samples_per_ray * _MARGIN / batch.room)
            count = math.ceil((end - first) / max(parts, 1))
            for buffer, column in zip(batch.rays, rays, strict=True):
                if column is not None:
                    buffer[:count] = column[first : first + count]
            self.tracer.ray_span[1:].fill_(count)
            self._run(1)
            for column, buffer in zip(pixels, batch.pixels, strict=True):
                column[first : first + count] = buffer[:count]
            wanted = self.tracer.samples_wanted()
            self._samples_per_ray = max(wanted / count, _MEMORY * self._samples_per_ray)
            first += count if wanted <= batch.room else 0


class Marcher:
    """Samples `field` at intervals of `step` in the cells of `occupancy`, and at the sky if the space has one."""

    def __init__(self, field: Field, space: Space, device: torch.device, *, resolution: int, step: float) -> None:
        self.field, self.sky = field, space.sky
        self.occupancy, self.step = Occupancy(resolution, space.boxes, device), torch.tensor([step], device=device)
        rays, samples = _GPU_ROOM if devices.is_gpu(device) else _CPU_ROOM
        self.room = rays, min(samples, devices.memory(device) // _DEVICE_BYTES_PER_SAMPLE)

    def tracer(self, *, rays: int, samples: int, unpruned: Occupancy | None = None) -> Tracer:
        return Tracer(
            self.field,
            self.occupancy,
            self.step,
            sky=self.sky,
            unpruned=unpruned,
            rays=rays,
            samples=samples,
            quotas=_GPU_QUOTAS if devices.is_gpu(self.step.device) else _CPU_QUOTAS,
            cutoff=_CUTOFF,
        )

    @cached_property
    def _idle(self) -> queue.SimpleQueue[_Worker]:
        idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for _ in range(self._workers):
            tracer = self.tracer(rays=self.room[0], samples=self.room[1])
            idle.put(_Worker(tracer, recordable=self.field.recordable))
        return idle

    @property
    def _workers(self) -> int:
        return devices.workers(self.step.device) if self.field.recordable else 1

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_idle"}  # graphs hold addresses

    @torch.inference_mode(False)  # the pool's threads do not share the caller's mode
    def trace(self, rays: Rays) -> Pixels:
        count, idle, size = len(rays.origin), self._idle, self.room[0]
        pixels = Pixels.empty(count, self.field.channels, self.step.device)

        def trace_part(first: int) -> None:
            worker = idle.get()
            try:
                worker.trace(rays, pixels, first, min(first + size, count))
            finally:
                idle.put(worker)

        list((threads.pool().map if self._workers > 1 else map)(trace_part, range(0, count, size)))
        return pixels

    def occupied(self) -> Tensor:
        return self.occupancy.cells

    def tensors(self) -> dict[str, Tensor]:
        cells = self.occupancy.cells.cpu().numpy()
        return {"occupancy": torch.from_numpy(np.packbits(cells.reshape(*cells.shape[:2], -1), -1)), "step": self.step}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        boxes, side = self.occupancy.boxes, tensors["occupancy"].shape[1]
        self.step.copy_(expect(tensors, "step", 1))
        if side % 4 or not 0 < side <= self.occupancy.resolution or not 1.99 / MAX_STEPS_ACROSS < float(self.step) <= 2:
            raise ValueError("its occupancy grid or its step is out of range")
        bits = np.unpackbits(expect(tensors, "occupancy", boxes, side, side * side // 8).numpy())
        self.occupancy.assign(torch.from_numpy(bits).view(boxes, side, side, side).bool().to(self.step.device))
