"""Plain PyTorch forms of the kernels, slow and obvious, that the kernels are held against."""

import itertools

import torch

from rayloom.encodings.hash_grid import PRIMES
from rayloom.nn import spherical_harmonics
from rayloom.scene.metrics import over_white, psnr, to_bytes


def hash_encode(grid, table, positions):
    levels, first = [], 0
    for scale, side, entries in zip(grid.scales, grid.sides, grid.entries, strict=True):
        scaled = positions.clamp(0, 1) * scale + 0.5
        cell, feature = scaled.detach().floor().long(), 0
        for corner in itertools.product((0, 1), repeat=grid.dimensions):
            vertex, row = cell + cell.new_tensor(corner), 0
            for axis in range(grid.dimensions):
                dense = side**grid.dimensions <= entries
                row = row + vertex[:, axis] * side**axis if dense else row ^ vertex[:, axis] * PRIMES[axis]
            feature = feature + (1 - (scaled - vertex).abs()).prod(1, keepdim=True) * table[first + row % entries]
        levels.append(feature)
        first += entries
    return torch.cat(levels, 1)


def sines(values, frequencies):
    angles = torch.pi * values[:, :, None] * 2.0 ** torch.arange(frequencies, device=values.device)
    return torch.cat([angles.sin(), angles.cos()], 2).flatten(1)


def harmonic_sum(coefficients, directions):
    """The constant harmonic's coefficients come last."""
    return (coefficients[:, :27].view(-1, 9, 3) * spherical_harmonics(directions)[:, :9, None].roll(-1, 1)).sum(1)


def trilinear(voxels, table, positions):
    """Within the voxels of the inner box."""
    side = voxels.side
    dense = table[voxels.corners.rows[: (side + 1) ** 3].long()].view(1, *[side + 1] * 3, -1).permute(0, 4, 1, 2, 3)
    return torch.nn.functional.grid_sample(dense, positions.flip(1).view(1, 1, 1, -1, 3), align_corners=True)[
        0, :, 0, 0
    ].T


def weights(density, step):
    """Of the samples of one ray."""
    depth = density * step
    before = torch.cat([depth.new_zeros(1), depth.cumsum(0)[:-1]])[: len(depth)]
    return torch.exp(-before) * (1 - torch.exp(-depth))


def slope_along(function, value, direction, spacing):
    """A central finite difference."""
    with torch.no_grad():
        return (function(value + spacing * direction) - function(value - spacing * direction)).item() / (2 * spacing)


def photograph(view):
    return over_white(torch.tensor(view.read()))


def nearest_photograph_psnr(capture):
    """The score of a trivial method, which shows the training photograph taken nearest by."""
    scores = []
    for view in capture.held_out:
        nearest = min(capture.training, key=lambda other: ((other.camera.position - view.camera.position) ** 2).sum())
        scores.append(psnr(photograph(nearest), photograph(view)))
    return sum(scores) / len(scores)


def held_out_psnr(scene, capture):
    """Unlike `evaluate`, also from poses that were trained on."""
    pictures = (to_bytes(scene.render(view.camera).rgb).cpu() for view in capture.held_out)
    return sum(map(psnr, pictures, map(photograph, capture.held_out))) / len(capture.held_out)
