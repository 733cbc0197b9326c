"""A subject as codes over time, which a decoder turns into volumetric primitives."""

import copy
import dataclasses

import torch
from torch import Tensor
from torch.nn.functional import normalize

from rayloom.errors import RayloomError
from rayloom.fields.primitive_decoder import Decoded, Decoder
from rayloom.geometry.rays import Rays
from rayloom.geometry.space import Space
from rayloom.scene.model_file import expect
from rayloom.scene.protocols import Pixels
from rayloom.scene.scene import History, Scene
from rayloom.training.autograd import Tensors
from rayloom.volume.box_cells import BoxCells, frames_of
from rayloom.volume.primitives import Mixture, march_mixture


class PrimitiveScene(Scene):
    """Between two of its `moments`, it mixes their codes. `backdrop` is as `Photos` has it."""

    def __init__(
        self, decoder: Decoder, step: float, tensors: Tensors, space: Space, history: History, device: torch.device
    ) -> None:
        super().__init__(space, history, device)
        self.decoder, self.step, count = decoder, step, max(len(tensors["moments"]), 1)
        self.moments, self.backdrop = expect(tensors, "moments", count).double(), expect(tensors, "backdrop", 1, 4)
        shapes = decoder.shapes() | {"codes": (count, decoder.code)}
        self.learned = {name: expect(tensors, name, *shape).to(device, torch.float32) for name, shape in shapes.items()}
        self.skin, self.moves, self.blends = decoder.skin(self.learned), count > 1, count > 1
        self._behind = self.backdrop[:, :3].to(device) / 255 if self.backdrop.any() else None

    def code_at(self, time: float) -> Tensor:
        """Before the first moment and after the last, it stays."""
        codes, later = self.learned["codes"], min(int((self.moments <= time).sum()), len(self.moments) - 1)
        first, second = self.moments[[max(later - 1, 0), later]].tolist()
        share = min(max((time - first) / (second - first), 0), 1) if second > first else 0
        return codes[max(later - 1, 0)].lerp(codes[later], share)

    def with_codes(self, codes: Tensor) -> "PrimitiveScene":
        """The scene that goes through codes (moments, code) at an even pace; with one, a still scene."""
        if codes.dim() != 2 or codes.shape[1] != self.decoder.code or not len(codes) or not codes.isfinite().all():
            raise RayloomError(f"codes must be finite, and have the shape (moments, {self.decoder.code})")
        scene, cameras = copy.copy(self), self.history.viewpoints
        scene.learned = self.learned | {"codes": codes.to(self.device, torch.float32)}
        scene.moments, scene.moves = torch.linspace(0, 1, len(codes), dtype=torch.float64), len(codes) > 1
        scene.history = dataclasses.replace(self.history, cameras=cameras, other_cameras=(), altered=True)
        scene.blends = scene.moves
        return scene

    def at(self, time: float) -> "PrimitiveScene":
        return self.with_codes(self.code_at(time)[None]) if self.moves else self

    def blend(self, first: float, second: float) -> "PrimitiveScene":
        if not (0 <= first <= 1 and 0 <= second <= 1):
            raise RayloomError(f"cannot blend the times {first} and {second}; choose two from 0 to 1")
        return self.with_codes(torch.stack([self.code_at(first), self.code_at(second)]))

    def primitives(self, eye: Tensor) -> Decoded:
        """Those of its first code in normalised space, as they look from there."""
        return self.decoder.decode(self.learned, self.skin, self.learned["codes"][0], normalize(eye, dim=0))

    def trace(self, rays: Rays) -> Pixels:
        """Colours are those for the first ray's origin."""
        pixels = Pixels.empty(len(rays.origin), 3, self.device)
        if not len(rays.origin):
            return pixels
        *poses, voxels = self.primitives(rays.origin[0])
        mixture = Mixture(frames_of(*poses), voxels.view(-1, 4), self.decoder.side)
        march_mixture(len(rays.origin), mixture, BoxCells.of(mixture.frames), rays, self.step, 0.5, pixels, None)
        if rays.span is None:
            pixels.colour[:], pixels.transmittance[:] = self.before_backdrop(pixels.colour, pixels.transmittance)
        return pixels

    def before_backdrop(self, colour: Tensor, transmittance: Tensor) -> tuple[Tensor, Tensor]:
        if self._behind is None:
            return colour, transmittance
        return colour + transmittance[:, None] * self._behind, 0 * transmittance

    def tensors(self) -> dict[str, Tensor]:
        return self.learned | {"moments": self.moments, "backdrop": self.backdrop}
