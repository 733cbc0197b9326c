"""Each photograph's exposure and pose, corrected from the evidence of its rays while the scene is learned.

On average the photographs stay as they were given, so that the scene keeps their coordinates and has their mean
appearance.
"""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rayloom.progress import log
from rayloom.scene.model_file import expect
from rayloom.training.batches import Source
from rayloom.training.evidence import POSE, Evidence
from rayloom.volume.tracer import new_span

Array = NDArray[np.float64]

_MOST_RAYS = 4096  # of a batch; on a GPU, more would only queue for the same few sums
_MOST_REACH = 16
_FIRST_WIDENING = 4  # of the reach: wrong poses blur the scene further
_EARLY, _GLANCE = 0.15, 4  # later than this, while nothing seems wrong, only one ray in so many is looked at
_RAYS = 100  # for each photograph, between two corrections
_FIRST_EXPOSURE, _FIRST_POSE = 192, 256  # steps; the fog before them says nothing
_EXPOSURE_PRIOR, _POSE_PRIOR = 0.005, 0.04  # the pull towards what was given, beside that of the evidence
_EXPOSURE_RATE, _DRIFT_SIGHTINGS = 0.5, 3
_MEMORY = 0.9
_LIKELY, _CERTAIN = 12.0, 60.0  # chi-squares of six degrees of freedom

# Shares of a photograph's squared error that moving its camera would remove.
_NOTICEABLE, _PLAIN, _WRONG_POSE = 0.007, 0.04, 0.1
_VISIBLE = (3 / 255) ** 2  # of that error itself, in the sum of the channels: one level of each
_LEAST_OFFSET, _WRONG_OFFSET, _STANDS_OUT = 0.1, 1.0, 5  # in pixels, and in times the other photographs' offset
_STAYS, _PATIENCE, _MENDED = 0.85, 2.0, 0.1  # of the worst offset; of the steps at the first sign; of the worst offset


class Corrections:
    """Changes `source.gains` and `source.cameras` in place."""

    def __init__(self, source: Source, *, exposure: float, poses: float) -> None:
        self.source, self.least_drift, self.pose_rate = source, exposure, poses
        self.log_gains, self.moves = np.zeros((source.views, 3)), np.zeros((source.views, POSE))
        self._given = torch.stack(self._pose_columns, -1).cpu().double().numpy()
        self._unused, self._pose_sums = np.zeros((2, source.views, POSE + 1, 8))
        self._parts: list[Tensor] = []
        self._span, self._reach = new_span(source.gains.device), source.gains.new_zeros(1, dtype=torch.int32)
        self._last_change = np.zeros_like(self.log_gains)
        self._first_seen, self._worst_offset = np.zeros((2, 1))
        self._focals = source.cameras.focal.mean(1).tolist()
        self._unused_rays, self._drifts, self._shaky = np.zeros((3, 1))

    @property
    def _pose_columns(self) -> tuple[Tensor, ...]:
        cameras = self.source.cameras
        return cameras.right, cameras.down, cameras.forward, cameras.position

    def new_evidence(self) -> Evidence:
        """For one more part of the batch."""
        self._parts.append(self.source.gains.new_zeros((POSE + 1) * self.source.views, 8))
        return Evidence(self._parts[-1], self._span, self._reach)

    def watch(self, rays: int, repeats: int, blur: float, progress: float) -> None:
        """Before each part traces `rays` rays `repeats` times, through a scene that is `blur` pixels unsharp."""
        alert = self._drifts or self._shaky or progress < _EARLY
        rays = min(rays, _MOST_RAYS) // (1 if alert else _GLANCE) if self.least_drift or self.pose_rate else 0
        self._span[1:].fill_(rays)
        if self._shaky:
            blur = max(blur, 1) * max(_FIRST_WIDENING * (1 - 1.5 * progress), 1)
        self._reach.fill_(min(max(round(blur), 1), _MOST_REACH) if self.pose_rate else 0)
        self._unused_rays += rays * repeats * len(self._parts) / self.source.views

    def update(self, steps: int, pace: float) -> None:
        """Takes in the last burst's evidence, and acts once there is enough."""
        for part in self._parts:
            self._unused += part.cpu().numpy().reshape(self._unused.shape)
            part.zero_()
        if self._unused_rays < _RAYS:
            return
        sums = np.nan_to_num(self._unused, posinf=0, neginf=0)
        self._unused[:], self._unused_rays[:] = 0, 0
        if self.least_drift and steps >= _FIRST_EXPOSURE:
            self._correct_exposure(sums[:, POSE, :3], sums[:, POSE, 3:6], pace)
        if self.pose_rate and steps >= _FIRST_POSE:
            self._pose_sums[:, :POSE, -1] *= _MEMORY  # a variance fades by the square
            self._pose_sums[:] = _MEMORY * self._pose_sums + sums
            self._correct_poses(steps, pace)

    def _correct_exposure(self, products: Array, squares: Array, pace: float) -> None:
        prior = _EXPOSURE_PRIOR * squares.mean() + 1e-9
        change = np.log((products + prior * np.exp(-self.log_gains)) / (squares + prior)).clip(-0.5, 0.5)
        change -= change.mean(0)
        # The product of two separate estimates holds no noise, on average.
        if not self._drifts >= _DRIFT_SIGHTINGS:
            seen = (change * self._last_change).mean() > self.least_drift**2
            self._drifts[:], self._last_change[:] = (self._drifts + 1) * seen, change
        if self._drifts >= _DRIFT_SIGHTINGS:
            self.log_gains += pace * _EXPOSURE_RATE * change
            self._apply_gains()

    def _correct_poses(self, steps: int, pace: float) -> None:
        """One step of Gauss-Newton, for the photographs whose evidence is beyond doubt."""
        sums = self._pose_sums
        normal, slope, squared_error = sums[:, :POSE, :POSE], sums[:, :POSE, POSE], sums[:, POSE, POSE] + 1e-9
        turn_weight = np.einsum("vii->v", normal[:, :3, :3]) + 1e-9
        variance = (sums[:, :3, -1].sum(1) + 1e-9) / turn_weight
        prior = _POSE_PRIOR * np.einsum("vii->i", normal).reshape(2, 3).mean(1).repeat(3) / len(normal) + 1e-9
        normal, slope = normal + np.diag(prior), slope + prior * self.moves
        step = np.linalg.solve(normal, slope[..., None])[..., 0]
        gain = (slope * step).sum(1)
        explained = (gain - POSE * variance).clip(min=0)  # beyond chance
        share, offset = explained / squared_error, np.sqrt(2 * explained / turn_weight) * self._focals
        if not self._shaky and pace > 0.5 and np.median(gain / variance) > 1.5 * POSE:
            visible = np.median(explained / (sums[:, POSE, -1] + 1e-9)) > _VISIBLE
            self._judge_poses(float(np.median(share)) * visible, float(np.median(offset)), steps)
        if self._shaky:
            moving = (gain > _LIKELY * variance) & (offset > _MENDED * self._worst_offset)
        else:
            stands_out = offset > max(
                _WRONG_OFFSET, _STANDS_OUT * self._worst_offset[0], _STANDS_OUT * np.median(offset)
            )
            moving = (gain > _CERTAIN * variance) & (share > _WRONG_POSE) & stands_out
        if moving.any():
            self.moves[moving] -= (
                pace * self.pose_rate * (1 - POSE * variance[moving] / gain[moving])[:, None] * step[moving]
            )
            sums[moving] = 0
            self._hold_in_place(normal)
            self._apply_moves()

    def _judge_poses(self, share: float, offset: float, steps: int) -> None:
        """A shape that is still wrong offsets the photographs too, and cameras that followed it would warp the scene.
        But that offset shrinks as training goes on, and the offset of wrong poses stays."""
        self._first_seen[:], self._worst_offset[:] = self._first_seen or steps, max(self._worst_offset[0], offset)
        stays = offset > max(_STAYS * self._worst_offset[0], _LEAST_OFFSET)
        if stays and share > (_NOTICEABLE if steps > _PATIENCE * self._first_seen else _PLAIN):
            self._shaky[:] = True
            log.info("the poses are off by %.1f pixels or more, and are being refined", offset)

    def _hold_in_place(self, normal: Array) -> None:
        """Turning, shifting or scaling all cameras together would only move the scene, so that part is removed."""
        together, positions = np.zeros((len(normal), POSE, 7)), self._given[..., 3]
        together[:, :, :POSE], together[:, 3:, :3], together[:, 3:, POSE] = np.eye(POSE), -_skew(positions), positions
        weighted = (normal.mean(0) @ together).reshape(-1, 7).T
        self.moves -= together @ np.linalg.lstsq(weighted @ together.reshape(-1, 7), weighted @ self.moves.ravel())[0]

    def _apply_gains(self) -> None:
        self.source.gains.copy_(torch.from_numpy(np.exp(self.log_gains)))

    def _apply_moves(self) -> None:
        half = _skew(self.moves[:, :3] / 2)
        axes = np.linalg.solve(np.eye(3) - half, (np.eye(3) + half) @ self._given[..., :3])  # Cayley's rotation
        moved = np.concatenate([axes.transpose(2, 0, 1), [self._given[..., 3] + self.moves[:, 3:]]], dtype=np.float32)
        for column, values in zip(self._pose_columns, moved, strict=True):
            column.copy_(torch.from_numpy(values))

    def state(self) -> dict[str, Tensor]:
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return {name.lstrip("_"): torch.from_numpy(array) for name, array in arrays.items() if name != "_given"}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name, values in self.state().items():
            values.copy_(expect(state, name, *values.shape))
        self._apply_gains()
        if self.moves.any():
            self._apply_moves()


def _skew(vectors: Array) -> Array:
    """The matrices of the cross products with these vectors."""
    return np.cross(np.eye(3), vectors[:, None])
