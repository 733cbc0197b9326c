"""A PlenOctree as the .npz file of svox and volrend. It holds one box: the inner one."""

from pathlib import Path

import numpy as np
import torch

from rayloom.baked.cells import Cells
from rayloom.baked.harmonic_voxels import FUNCTIONS, decoded
from rayloom.baked.plenoctree import build_nodes
from rayloom.baked.volume import BakedVolume
from rayloom.errors import RayloomError
from rayloom.files import replacing
from rayloom.geometry.space import Space
from rayloom.progress import log

_ROWS_AT_ONCE = 2**18
_LARGEST_HALF = float(np.finfo(np.float16).max)


def write_svox(volume: BakedVolume, space: Space, path: Path) -> None:
    """`volume` has rows of harmonics."""
    inner = volume.cells.places[:, 0] == 0
    cells = Cells(volume.cells.side, 1, volume.cells.places[inner].cpu(), volume.cells.masks[inner].cpu())
    if not cells.count:
        raise RayloomError(f"{path}: holds only the scene's inner box, which is empty; export a web page instead")
    if not space.bounded:
        log.warning("%s holds one box, so all beyond the inner one, and the sky, is left out", path)
    children, parents, depth = build_nodes(cells)
    voxel, numbers = 2 * space.radius / cells.side, torch.arange(len(parents), dtype=torch.int32)
    data = torch.zeros(len(children), 3 * FUNCTIONS + 1, dtype=torch.float16)
    for leaves in (children < 0).nonzero()[:, 0].split(_ROWS_AT_ONCE):
        density, coefficients = decoded(volume.rows[(-1 - children[leaves]).to(volume.device)].cpu())
        values = torch.cat([coefficients.mT.flatten(1), density[:, None] / voxel], 1)
        data[leaves] = values.clamp_(max=_LARGEST_HALF).half()
    levels = torch.zeros_like(parents)
    for _ in range(depth):
        levels[1:] = levels[parents[1:] >> 3] + 1
    scale = 1 / (voxel * 2**depth)
    offset = scale * (space.radius - np.array(space.centre))
    _note_losses(path, np.abs(offset).max() * 2**depth)
    with replacing(path) as temporary, temporary.open("wb") as file:
        np.savez_compressed(
            file,
            data_dim=data.shape[1],
            data_format=f"SH{FUNCTIONS}",
            child=(children - numbers.repeat_interleave(8)).where(children > 0, 0).view(-1, 2, 2, 2),
            data=data.view(-1, 2, 2, 2, data.shape[1]),
            invradius3=np.full(3, scale, np.float32),
            offset=offset.astype(np.float32),
            parent_depth=torch.stack([parents, levels], 1),
            n_internal=len(parents),
            n_free=0,
            depth_limit=depth,
            geom_resize_fact=1.0,
        )


def _note_losses(path: Path, voxels_from_origin: float) -> None:
    if voxels_from_origin * np.finfo(np.float32).eps > 1:
        log.warning("%s keeps positions in float32, which this far from the origin is coarser than a voxel", path)
