"""The settings of every method that trains through the occupancy marcher."""

from dataclasses import dataclass

from rayloom.training.settings import setting
from rayloom.volume.marching import MAX_STEPS_ACROSS
from rayloom.volume.occupancy import MAX_RESOLUTION


@dataclass(frozen=True)
class VolumeSettings:
    rate: float = setting(0.01, 1e-6, 1e3, "the highest learning rate")
    batch: int = setting(2**14, 2**8, 2**21, "samples in each of the last steps; the first have a quarter")
    steps_across: int = setting(320, 8, MAX_STEPS_ACROSS, "samples across the inner box, in the end")
    grid: int = setting(128, 16, MAX_RESOLUTION, "occupancy cells across each box", multiple=16)
    threshold: float = setting(0.02, 0, 1, "a cell is pruned if no sample in it would stop this share of the light")
    distortion: float = setting(0.0, 0, 10, "the weight of the distortion loss")
    decay: float = setting(
        0.0, 0, 1e3, "the weight of the tables' squared values, beside the squared error of all pixels"
    )
    depth: float = setting(0.01, 0, 10, "the weight of the depth loss, where the capture has depth")
    damping: float = setting(0.0, 0, 10, "gradients fade within this share of the typical distance from a camera")
    tolerance: float = setting(0.12, 0, 1, "a region with more error than this may be a passer-by; 0 trusts them all")
    exposure: float = setting(
        0.02, 0, 1, "exposures are corrected if they differ by more than this share; 0 never does"
    )
    poses: float = setting(1.5, 0, 1.9, "the rate at which each photograph's pose is corrected, if it is off")
