"""The settings that methods share."""

from dataclasses import dataclass
from typing import Any

from rayloom.compute import devices
from rayloom.training.settings import setting
from rayloom.training.stages import Job
from rayloom.volume.marching import MAX_STEPS_ACROSS
from rayloom.volume.occupancy import MAX_RESOLUTION


@dataclass(frozen=True)
class RaySettings:
    """Of every method that composites samples along rays."""

    rate: float = setting(0.01, 1e-6, 1e3, "the highest learning rate")
    batch: int = setting(2**14, 2**8, 2**21, "samples in each of the last steps; the first have a quarter")
    most_rays: int = setting(2**21, 2**4, 2**21, "in a step, even if their samples do not fill the batch")
    distortion: float = setting(0.0, 0, 10, "the weight of the distortion loss")
    depth: float = setting(0.01, 0, 10, "the weight of the depth loss, where the capture has depth")
    damping: float = setting(0.0, 0, 10, "gradients fade within this share of the typical distance from a camera")
    tolerance: float = setting(0.12, 0, 1, "a region with more error than this may be a passer-by; 0 trusts them all")
    exposure: float = setting(
        0.02, 0, 1, "exposures are corrected if they differ by more than this share; 0 never does"
    )
    poses: float = setting(1.5, 0, 1.9, "the rate at which each photograph's pose is corrected, if it is off")


@dataclass(frozen=True)
class VolumeSettings(RaySettings):
    """Of those that march through Instant-NGP's occupancy grid."""

    steps_across: int = setting(320, 8, MAX_STEPS_ACROSS, "samples across the inner box, in the end")
    grid: int = setting(128, 16, MAX_RESOLUTION, "occupancy cells across each box", multiple=16)
    threshold: float = setting(0.02, 0, 1, "a cell is pruned if no sample in it would stop this share of the light")
    decay: float = setting(
        0.0, 0, 1e3, "the weight of the tables' squared values, beside the squared error of all pixels"
    )


def remedies(job: Job) -> dict[str, Any]:
    """The defaults of the settings that answer a capture's faults."""
    bounded, base = job.space.boxes == 1, RaySettings()
    return {
        "distortion": 0.03 if not bounded else 0.0 if job.space.sky else 0.1,  # before a sky, it costs thin parts
        "damping": 0.0 if bounded else 0.75,
        "exposure": 0.04 if bounded else base.exposure,  # an object's sheen changes its brightness as a whole
        "poses": 0.0 if len(job.photos.depth) else base.poses,  # colour would pull the depth maps out of line
    }


def cautious_remedies(job: Job) -> dict[str, Any]:
    """For a field that stays blurred for long: poses would follow its blur, and its fine parts look like passers-by."""
    return remedies(job) | {"poses": 0.0, "tolerance": 0.0}


def batch_for(job: Job) -> int:
    """For a field with few samples on each ray."""
    device = job.photos.device
    if devices.is_gpu(device):
        return 2**18 if job.effort > 10 else 2**17
    return max(round(2**14 * min(max(job.effort, 0.1), 16) ** 0.3), 2**12 * devices.workers(device))
