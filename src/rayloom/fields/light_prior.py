"""A prior over light fields: a hypernetwork turns the code of each member of a family into a network's weights."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayloom.compute import devices
from rayloom.compute.mlp.groups import Grouping
from rayloom.errors import RayloomError
from rayloom.fields.light_field import LightField, LightShape, Lookout
from rayloom.geometry.cameras import Camera
from rayloom.geometry.rays import Rays
from rayloom.geometry.space import Space
from rayloom.scene.model_file import expect
from rayloom.scene.protocols import Pixels
from rayloom.scene.scene import History
from rayloom.training.autograd import Learned, Tensors
from rayloom.training.batches import LOSS_SCALE, Source
from rayloom.training.pixel_batches import PixelBatch, PixelTrainer, mean_error, remember
from rayloom.training.priors import Family, Lottery, Prior
from rayloom.training.stages import Job, Stage, warmed

_RATES = {"codes": 10, "first": 1, "first_bias": 1, "second": 0.1, "weights": 1}
_FIRST_SPREAD, _CODE_NOISE = 0.1, 0.1
_FITTING_RAYS, _FITTING_RATE, _FITTING_PENALTY = 512, 0.1, 1e-3
_FARTHER = 1.5  # than any of the family's cameras


class Hyper(NamedTuple):
    """The sizes of a code and of the hypernetwork's hidden layer, and of the light field that it gives."""

    code: int
    hidden: int
    light: LightShape

    def shapes(self, members: int) -> dict[str, tuple[int, ...]]:
        size, hidden = self.light.network().size, self.hidden
        layers = {"first": (self.code, hidden), "first_bias": (hidden,), "second": (hidden, size), "weights": (size,)}
        return {"codes": (members, self.code), **layers}

    def initial(self, members: int, generator: torch.Generator) -> dict[str, Tensor]:
        tensors = {name: torch.randn(shape, generator=generator) for name, shape in self.shapes(members).items()}
        tensors["weights"] = self.light.network().initial_weights(generator, deep=True)
        tensors["codes"] *= 0.01
        tensors["first"] *= (2 / self.code) ** 0.5
        tensors["first_bias"] *= 0.1
        tensors["second"] *= _FIRST_SPREAD * tensors["weights"].std() / self.hidden**0.5
        return tensors


def weights_of(tensors: Tensors, codes: Tensor) -> Tensor:
    """(codes, weights)."""
    hidden = torch.addmm(tensors["first_bias"], codes, tensors["first"]).relu()
    return torch.addmm(tensors["weights"], hidden, tensors["second"])


class LightPrior(Prior):
    costly_depth = True

    def __init__(self, hyper: Hyper, tensors: Tensors, space: Space, history: History, device: torch.device) -> None:
        super().__init__(space, history, device)
        self.shape, self.family = hyper.light, Family.stored(tensors)
        shapes = hyper.shapes(len(self.family.fingerprints))
        self.learned = {name: expect(tensors, name, *shape).to(device, torch.float32) for name, shape in shapes.items()}

    def light_field(self, codes: Tensor, history: History) -> LightField:
        """Of one code (1, code); for several, their networks lie end to end."""
        return LightField(self.shape, weights_of(self.learned, codes).view(-1), self.space, history, self.device)

    def trace(self, rays: Rays) -> Pixels:
        return self.light_field(self.learned["codes"][:1], self.history).trace(rays)

    def distances(self, rays: Rays) -> Tensor:
        return self.light_field(self.learned["codes"][:1], self.history).distances(rays)

    def tensors(self) -> dict[str, Tensor]:
        return self.learned | self.family._asdict()

    def space_for(self, cameras: Sequence[Camera]) -> Space:
        """Rays are in the family's own coordinates, and it knows only those from where its cameras stood."""
        known, given = (
            self.space.normalise(np.array([c.position for c in each])) for each in (self.history.cameras, cameras)
        )
        usual, distances = np.linalg.norm(known, axis=1), np.linalg.norm(given, axis=1)
        fits = distances <= _FARTHER * usual.max()
        if self.space.kind == "object":
            forwards = np.array([camera.forward for camera in cameras])
            aside, ahead = np.linalg.norm(np.cross(given, forwards), axis=1), (given * forwards).sum(1) < 0
            fits &= (distances >= usual.min() / _FARTHER) & (aside < 1) & ahead
        if not fits.all():
            raise RayloomError(
                "a camera does not stand or look as the prior's did; give it in the family's coordinates"
            )
        return self.space

    def begin(self, job: Job) -> tuple[LightField, list[Stage]]:
        history = History(self.history.method, self.history.settings, job.photos.cameras)
        history.other_cameras = self.history.viewpoints
        scene = self.light_field(self.learned["codes"].mean(0, keepdim=True), history)
        return scene, [Stage(1, lambda: CodeTrainer(self, scene, job), refines=True)]


class _Trainer(PixelTrainer):
    """Each step takes a few codes through the hypernetwork, and as many groups of rays through their networks."""

    burst, recordable = 8, False

    def __init__(self, prior: LightPrior, job: Job, learned: Learned, *, codes: int, rays: int, rate: float) -> None:
        self.prior, self.learned, self.parameters, self.rate = prior, learned, learned.parameters, rate
        self.lottery, self.codes, self.rays, device = Lottery(job), codes, rays, prior.device
        self.source = Source.of(job.photos, job.space).choosing(codes * rays)
        self.batch = PixelBatch(self.source, 0, codes * rays)
        networks = torch.arange(codes, dtype=torch.int32, device=device).repeat_interleave(rays)
        groups = Grouping(codes, codes * rays, device).sort(codes * rays, networks)
        self._field = prior.light_field(prior.learned["codes"][:1].expand(codes, -1), prior.history)
        self._lookout, self._seed = Lookout(self._field, codes * rays, groups), networks.new_zeros(1)
        self._stream, self._steps = job.stream, 0

    def plan(self, progress: float, steps: int) -> float:
        self._steps = steps
        self.lottery.begin(steps)
        return self.rate * warmed(progress)

    def weight_gradients(self, weights: Tensor, members: Tensor) -> Tensor:
        """Of the mean loss of each member's rays."""
        self._steps += 1
        self._seed.fill_((self._stream + self._steps) % 2**30)
        self.source.chosen.copy_(self.lottery.views(members, self.rays).view(-1))
        self._field.weights.copy_(weights.view(-1))
        self._field.network.load()
        self._lookout.d_weights.zero_()
        self.batch.draw(self._seed)
        self._lookout.look(self.batch.rays, self.batch.pixels)
        self.batch.compare()
        self._lookout.backward(self.batch.d_pixels)
        remember([self.batch])
        return self._lookout.d_weights.view_as(weights)

    def after_update(self) -> None:
        """Each step makes its networks anew."""

    def review(self) -> float:
        return mean_error([self.batch])


class PriorTrainer(_Trainer):
    """Trains the codes and the hypernetwork together. Noise on the codes makes those between them mean something."""

    def __init__(self, prior: LightPrior, job: Job, *, members: int, rays: int, rate: float, penalty: float) -> None:
        learned = Learned(prior.learned, _RATES)
        super().__init__(prior, job, learned, codes=job.team.share(members), rays=max(rays // members, 1), rate=rate)
        self._penalty = penalty * LOSS_SCALE * self.rays

    def step(self) -> None:
        members, device = self.lottery.members(self.codes), self.prior.device
        noise = _CODE_NOISE * self.lottery.noise(self.codes, self.prior.learned["codes"].shape[1]).to(device)

        def decode(tensors: Tensors) -> tuple[Tensor, Tensor]:
            codes = tensors["codes"].index_select(0, members.to(device))
            return weights_of(tensors, codes + noise), codes

        (weights, codes), backward = self.learned.traced(decode)
        self.learned.add(backward(self.weight_gradients(weights, members), self._penalty * codes))


class CodeTrainer(_Trainer):
    """Finds one new code, and changes nothing else. The code is held in standard deviations of the family's own, so
    that what the pictures leave open stays typical."""

    def __init__(self, prior: LightPrior, scene: LightField, job: Job) -> None:
        codes = prior.learned["codes"].cpu()
        variances, axes = torch.linalg.eigh(codes.T.cov(correction=0).view(codes.shape[1], -1))
        self._mean = codes.mean(0).to(prior.device)
        self._axes = (axes * variances.clamp(min=0).sqrt()).T.to(prior.device)
        self._scene, self._found = scene, {"code": torch.zeros_like(self._mean)[None]}
        copies = devices.workers(prior.device)  # a CPU thread takes whole networks
        learned, rays = Learned(self._found, {"code": 1}), -(-_FITTING_RAYS // copies)
        super().__init__(prior, job, learned, codes=copies, rays=rays, rate=_FITTING_RATE)
        self._penalty = _FITTING_PENALTY * LOSS_SCALE * self.rays * copies / len(job.photos.cameras)

    def _decode(self, found: Tensors) -> tuple[Tensor, Tensor]:
        return weights_of(self.prior.learned, self._mean + found["code"] @ self._axes), found["code"]

    def step(self) -> None:
        (weights, code), backward = self.learned.traced(self._decode)
        d_weights = self.weight_gradients(weights.repeat(self.codes, 1), self.lottery.members(self.codes))
        self.learned.add(backward(d_weights.sum(0, keepdim=True), self._penalty * code))

    def review(self) -> float:
        self._scene.weights.copy_(self._decode(self._found)[0][0])
        self._scene.network.load()
        return super().review()
