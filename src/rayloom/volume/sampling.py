"""What samplers that work through a tracer share: rendering any number of rays on its fixed buffers."""

import math
import queue
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from rayloom.compute import devices, graphs, threads
from rayloom.geometry.boxes import ENDLESS
from rayloom.geometry.rays import Rays
from rayloom.geometry.space import Space
from rayloom.scene.protocols import Medium, Pixels
from rayloom.volume.occupancy import Occupancy
from rayloom.volume.tracer import Tracer

_MARGIN, _MEMORY = 1.15, 0.95

# Rays and samples at a time. Either holds the longest ray there can be.
_GPU_ROOM, _CPU_ROOM = (2**21, 10 * 2**20), (2**12, 2**17)
_MOST_SAMPLES_PER_RAY = 64  # of room, so that a small picture does not take a GPU's gigabytes
_DEVICE_BYTES_PER_SAMPLE = 2000  # the widest fields take about half of that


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


class TracingSampler(ABC):
    """`step` is (1,) the usual distance between samples in the inner box."""

    def __init__(self, field: Medium, space: Space, device: torch.device, step: float) -> None:
        self.field, self.sky, self.device, self.recordable = field, space.sky, device, field.recordable
        self.step = torch.tensor([step], device=device)
        rays, samples = _GPU_ROOM if devices.is_gpu(device) else _CPU_ROOM
        self.room = rays, min(samples, devices.memory(device) // _DEVICE_BYTES_PER_SAMPLE)
        self._crew: tuple[int, queue.SimpleQueue[_Worker]] | None = None

    @abstractmethod
    def tracer(self, *, rays: int, samples: int, unpruned: Occupancy | None = None) -> Tracer:
        """With `unpruned`, one for training."""

    @abstractmethod
    def occupied(self) -> Tensor: ...

    @property
    def spacing(self) -> float:
        return float(self.step)

    def _crew_for(self, count: int) -> tuple[int, queue.SimpleQueue[_Worker]]:
        """How many rays a worker takes, and the idle ones. They are replaced when larger ones would serve better."""
        rays = min(max(2 ** count.bit_length(), _CPU_ROOM[0]), self.room[0])
        if self._crew is None or self._crew[0] < rays:
            self._crew, idle = None, queue.SimpleQueue[_Worker]()
            for _ in range(self._workers):
                tracer = self.tracer(rays=rays, samples=min(rays * _MOST_SAMPLES_PER_RAY, self.room[1]))
                idle.put(_Worker(tracer, recordable=self.recordable))
            self._crew = rays, idle
        return self._crew

    @property
    def _workers(self) -> int:
        return devices.workers(self.device) if self.recordable else 1

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_crew": None}  # graphs hold addresses

    @torch.inference_mode(False)  # the pool's threads do not share the caller's mode
    def trace(self, rays: Rays) -> Pixels:
        size, idle = self._crew_for(count := len(rays.origin))
        pixels = Pixels.empty(count, self.field.channels, self.device)

        def trace_part(first: int) -> None:
            worker = idle.get()
            try:
                worker.trace(rays, pixels, first, min(first + size, count))
            finally:
                idle.put(worker)

        list((threads.pool().map if self._workers > 1 else map)(trace_part, range(0, count, size)))
        return pixels
