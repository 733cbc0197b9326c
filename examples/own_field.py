"""Trains a field of your own from the building blocks. Usage: python examples/own_field.py [STEPS]"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rayloom.nn import FusedMLP, HashEncoding, OccupancyGrid, camera_rays, composite, march, spherical_harmonics
from rayloom.synthetic.scenes import write_capture

RADIUS = 1.2  # the scene lies in a cube of this half-width


class MyField(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoding = HashEncoding(log2_entries=15, finest=128)
        self.geometry = FusedMLP(self.encoding.width, 16)
        self.colour = FusedMLP(16 + 16, 3, activation="sigmoid")

    def describe(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        features = self.geometry(self.encoding(positions / (2 * RADIUS) + 0.5))
        return features[:, 0].clamp(max=10).exp(), features

    def forward(self, positions: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        density, features = self.describe(positions)
        return density, self.colour(torch.cat([features, spherical_harmonics(directions)], 1))


device = "cuda" if torch.cuda.is_available() else "cpu"
with tempfile.TemporaryDirectory() as folder:  # for your own photographs: rayloom.load_capture(folder)
    capture = write_capture("still-life", Path(folder), size=96, views=48, test_views=1)
    rgba = torch.tensor(np.concatenate([view.read().reshape(-1, 4) for view in capture.views]), device=device) / 255
rays = [camera_rays(camera, device) for camera in capture.cameras]
origins, directions = torch.cat([each.origin for each in rays]), torch.cat([each.direction for each in rays])
unseen = torch.arange(len(rgba) - 96 * 96, len(rgba), device=device)  # the last view's pixels

torch.manual_seed(0)
field, grid = MyField().to(device), OccupancyGrid(radius=RADIUS).to(device)
optimiser = torch.optim.Adam(field.parameters(), lr=0.01, betas=(0.9, 0.99), eps=1e-15, fused=True)


def error(pixels: Tensor, background: Tensor | float, *, jitter: bool) -> Tensor:
    samples = march(origins[pixels], directions[pixels], grid, step=0.02, jitter=jitter)
    seen = composite(*field(samples.position, directions[pixels][samples.ray]), samples)
    colour, alpha = rgba[pixels].split([3, 1], 1)
    return (seen.colour - colour * alpha + (alpha - seen.opacity[:, None]) * background).square().mean()


for step in range(int(sys.argv[1]) if len(sys.argv) > 1 else 600):
    if step >= 48 and step % 16 == 0:
        grid.update(lambda positions: field.describe(positions)[0])
    pixels = torch.randint(len(rgba) - len(unseen), (1024,), device=device)
    optimiser.zero_grad()
    error(pixels, torch.rand(1024, 3, device=device), jitter=True).backward()
    optimiser.step()

with torch.no_grad():
    print(f"{-10 * error(unseen, 1.0, jitter=False).log10():.1f} dB on a view that it has not seen")
