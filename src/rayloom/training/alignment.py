"""Refining poses by Gauss-Newton steps. On average they stay as given, so the scene keeps their coordinates."""

import numpy as np
import torch

from rayloom.geometry.cameras import Array
from rayloom.geometry.rays import CameraTable
from rayloom.progress import log
from rayloom.training.evidence import POSE

_PRIOR = 0.04  # the pull towards the given pose, beside that of the evidence
_MEMORY = 0.9
_SUGGESTIVE, _LIKELY, _CERTAIN = 9.0, 12.0, 60.0  # chi-squares of six degrees of freedom
_LATEST_PACE = 0.5  # after this, too little training is left to gain from a start

# Shares of a photograph's squared error that moving its camera would remove.
_NOTICEABLE, _PLAIN, _WRONG_POSE = 0.007, 0.04, 0.1
_VISIBLE = (3 / 255) ** 2  # of that error itself, in the sum of the channels: one level of each

# Offsets between a photograph and the rendering.
_LEAST_OFFSET, _WRONG_OFFSET = 0.1, 1.0  # pixels
_STANDS_OUT = 5  # times that of the others
_STAYS, _MENDED = 0.85, 0.1  # of the worst so far
_PATIENCE = 2.0  # times the steps at the first sign of one


class Alignment:
    """Changes `cameras` in place: all of them once the capture is judged `shaky`, and until then only stray ones.

    Attributes:
        moves: (views, 6) each camera's turn and shift, in normalised space.
    """

    def __init__(self, cameras: CameraTable, rate: float) -> None:
        self.rate, self._columns = rate, (cameras.right, cameras.down, cameras.forward, cameras.position)
        self._given = torch.stack(self._columns, -1).cpu().double().numpy()
        self._focals = cameras.focal.mean(1).tolist()
        self.moves, self._sums = np.zeros((len(self._given), POSE)), np.zeros((len(self._given), POSE + 1, 8))
        self.shaky, self._first_seen, self._worst_offset = np.zeros(1), np.zeros(1), np.zeros(1)

    def correct(self, evidence: Array, steps: int, pace: float) -> None:
        """From new sums, as `Evidence` has them. Each photograph's add up until they leave no doubt."""
        sums = self._sums
        sums[:, :POSE, -1] *= _MEMORY  # a variance fades by the square
        sums[:] = _MEMORY * sums + evidence
        normal, slope = sums[:, :POSE, :POSE], sums[:, :POSE, POSE]
        squared_error, weight = sums[:, POSE, -2:].T + 1e-9
        turn_weight = np.einsum("vii->v", normal[:, :3, :3]) + 1e-9
        variance = (sums[:, :3, -1].sum(1) + 1e-9) / turn_weight
        prior = _PRIOR * np.einsum("vii->i", normal).reshape(2, 3).mean(1).repeat(3) / len(normal) + 1e-9
        normal, slope = normal + np.diag(prior), slope + prior * self.moves
        step = np.linalg.solve(normal, slope[..., None])[..., 0]
        chi_square = (slope * step).sum(1) / variance
        explained = (chi_square - POSE).clip(min=0) * variance  # beyond chance
        share, offset = explained / squared_error, np.sqrt(2 * explained / turn_weight) * self._focals
        if not self.shaky and pace > _LATEST_PACE and np.median(chi_square) > _SUGGESTIVE:
            visible = np.median(explained / weight) > _VISIBLE
            self._judge(float(np.median(share)) * visible, float(np.median(offset)), steps)
        if self.shaky:
            moving = (chi_square > _LIKELY) & (offset > _MENDED * self._worst_offset)
        else:
            least = max(_WRONG_OFFSET, _STANDS_OUT * max(self._worst_offset[0], np.median(offset)))
            moving = (chi_square > _CERTAIN) & (share > _WRONG_POSE) & (offset > least)
        if moving.any():
            self.moves[moving] -= pace * self.rate * (1 - POSE / chi_square[moving, None]) * step[moving]
            sums[moving] = 0
            self._hold_in_place(normal)
            self.apply()

    def _judge(self, share: float, offset: float, steps: int) -> None:
        """A shape that is still wrong offsets the photographs too, and cameras that followed it would warp the scene.
        But that offset shrinks as training goes on, and the offset of wrong poses stays."""
        self._first_seen[:], self._worst_offset[:] = self._first_seen or steps, max(self._worst_offset[0], offset)
        stays = offset > max(_STAYS * self._worst_offset[0], _LEAST_OFFSET)
        if stays and share > (_NOTICEABLE if steps > _PATIENCE * self._first_seen else _PLAIN):
            self.shaky[:] = True
            log.info("the poses are off by %.1f pixels or more, and are being refined", offset)

    def _hold_in_place(self, normal: Array) -> None:
        """Turning, shifting or scaling all cameras together would only move the scene, so that part is removed."""
        together, positions = np.zeros((len(normal), POSE, 7)), self._given[..., 3]
        together[:, :, :POSE], together[:, 3:, :3], together[:, 3:, POSE] = np.eye(POSE), -_skew(positions), positions
        weighted = (normal.mean(0) @ together).reshape(-1, 7).T
        self.moves -= together @ np.linalg.lstsq(weighted @ together.reshape(-1, 7), weighted @ self.moves.ravel())[0]

    def apply(self) -> None:
        half = _skew(self.moves[:, :3] / 2)
        axes = np.linalg.solve(np.eye(3) - half, (np.eye(3) + half) @ self._given[..., :3])  # Cayley's rotation
        moved = np.concatenate([axes.transpose(2, 0, 1), [self._given[..., 3] + self.moves[:, 3:]]], dtype=np.float32)
        for column, values in zip(self._columns, moved, strict=True):
            column.copy_(torch.from_numpy(values))

    def arrays(self) -> dict[str, Array]:
        judgement = {"shaky": self.shaky, "first_seen": self._first_seen, "worst_offset": self._worst_offset}
        return {"moves": self.moves, "pose_sums": self._sums} | judgement


def _skew(vectors: Array) -> Array:
    """The matrices of the cross products with these vectors."""
    return np.cross(np.eye(3), vectors[:, None])
