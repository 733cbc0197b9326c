"""pixelNeRF (Yu et al. 2021): a field that reads features of a few pictures, and so needs no training of its own."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rayloom.compute import devices, graphs, threads
from rayloom.compute.mlp.network import MAX_WIDTH
from rayloom.errors import RayloomError
from rayloom.fields.image_encoder import Encoder, as_input
from rayloom.fields.pixel_field import PixelDesign, PixelField, Sights
from rayloom.geometry.cameras import Camera
from rayloom.geometry.gaze import poses_of, typical_pinhole
from rayloom.geometry.rays import CameraTable
from rayloom.geometry.space import Space
from rayloom.scene.model_file import expect
from rayloom.scene.scene import History
from rayloom.training.autograd import Learned, Tensors
from rayloom.training.priors import Family, Lottery, Prior
from rayloom.training.ray_trainer import RayTrainer
from rayloom.training.settings import setting
from rayloom.training.stages import Job, Method, Stage
from rayloom.training.volume_settings import RaySettings
from rayloom.volume.even_sampling import MAX_SAMPLES
from rayloom.volume.hierarchical import Division, HierarchicalSampler
from rayloom.volume.volume_scene import VolumeScene

PixelScene = VolumeScene[PixelField, HierarchicalSampler]

_ENCODER, _ENCODER_RATE = "encoder.", 0.4
_COARSE_WEIGHT = 0.3
_TARGET_VIEWS = 8  # of each subject, in a step
_FAINT_DENSITY = 1e-3
_GPU_SIZES = {"batch": 2**21, "rate": 0.003, "members": 64, "encoder_width": 48, "encoder_blocks": 2, "features": 64}
_GPU_SIZES |= {"width": 64, "view_layers": 3, "coarse_samples": 32, "fine_samples": 32}


@dataclass(frozen=True)
class Settings(RaySettings):
    side: int = setting(64, 16, 512, "the encoder sees pictures of so many pixels across and down", multiple=16)
    encoder_width: int = setting(16, 8, 256, "of its first stage; the last has three times as many", multiple=8)
    encoder_blocks: int = setting(1, 0, 8, "residual blocks in each of its two coarse stages")
    features: int = setting(32, 4, MAX_WIDTH, "that a point picks up from each picture")
    width: int = setting(32, 4, MAX_WIDTH, "of both networks")
    view_layers: int = setting(2, 1, 12, "that take each view alone")
    joint_layers: int = setting(1, 1, 12, "that take the mean over the views")
    frequencies: int = setting(4, 1, 16, "in the encoding of the point")
    coarse_samples: int = setting(16, 2, MAX_SAMPLES, "on each ray, in the first pass")
    fine_samples: int = setting(16, 2, MAX_SAMPLES, "on each ray, drawn from the first pass's weights")
    members: int = setting(16, 1, 256, "captures in a step")
    most_inputs: int = setting(2, 1, 8, "a step gives each of them one picture, or up to so many")

    def design(self) -> PixelDesign:
        return PixelDesign(self.features, self.width, self.view_layers, self.joint_layers, self.frequencies)

    def encoder(self) -> Encoder:
        return Encoder(self.encoder_width, self.encoder_blocks, self.features)


def _parts(
    history: History, space: Space, tensors: Tensors, cameras: Sequence[Camera], device: torch.device
) -> tuple[PixelField, HierarchicalSampler, Space, History, torch.device]:
    """Of the scene that `cameras` saw, whose pictures and features are among the tensors."""
    settings, views = Settings(**history.settings), len(cameras)
    pictures, features, anchor = (
        expect(tensors, name, *shape).to(device, torch.float32)
        for name, shape in (
            ("pictures", (views * settings.side**2, 4)),
            ("features", (views * settings.side**2 // 4, settings.features)),
            ("anchor", (1, 3)),
        )
    )
    rows = torch.arange(max(views, 1), dtype=torch.int32, device=device)
    sights = Sights(CameraTable.of(cameras, space, device), rows, pictures, features, settings.side, anchor, 1, rows)
    sizes = (network.size for network in settings.design().networks())
    weights = [expect(tensors, name, size) for name, size in zip(("view_weights", "weights"), sizes, strict=True)]
    field = PixelField(settings.design(), space, weights, sights, views)
    return field, _sampler(field, settings), space, history, device


def _sampler(field: PixelField, settings: Settings) -> HierarchicalSampler:
    division = Division(settings.coarse_samples, settings.fine_samples, blurs=True)
    return HierarchicalSampler(field, field, field.space, field.device, division, _COARSE_WEIGHT)


def _middles(cameras: Sequence[Camera], anchor: NDArray[np.float64]) -> NDArray[np.float64]:
    poses = poses_of(cameras)
    return poses[:, :3, 3] + poses[:, :3, :3] @ anchor


class PixelPrior(PixelScene, Prior):
    def __init__(self, history: History, space: Space, tensors: Tensors, device: torch.device) -> None:
        super().__init__(*_parts(history, space, tensors, history.cameras[:1], device))
        self.family, self.settings = Family.stored(tensors), Settings(**history.settings)
        self.encoder = {
            name: expect(tensors, _ENCODER + name, *shape).to(device, torch.float32)
            for name, shape in self.settings.encoder().shapes().items()
        }

    def tensors(self) -> dict[str, Tensor]:
        encoder = {_ENCODER + name: tensor for name, tensor in self.encoder.items()}
        return super().tensors() | encoder | self.family._asdict()

    def see(self, pictures: Sequence[Tensor]) -> dict[str, Tensor]:
        given = as_input(pictures, self.settings.side)
        features = self.settings.encoder().encode(self.encoder, given)
        return {"pictures": given.flatten(0, 2), "features": features.flatten(0, 2)}

    def space_for(self, cameras: Sequence[Camera]) -> Space:
        """It lies before the cameras as the family's did, so their world may have any origin and axes."""
        middles = _middles(cameras, self.field.sights.anchor[0].cpu().double().numpy() * self.space.radius)
        if self.space.kind == "object" and np.linalg.norm(middles - middles.mean(0), axis=1).max() > self.space.radius:
            raise RayloomError("the cameras do not look at one place from the prior's distance; use the family's units")
        return dataclasses.replace(self.space, centre=tuple(middles.mean(0).tolist()))

    def begin(self, job: Job) -> tuple[PixelScene, list[Stage]]:
        history, shift = History(self.history.method, self.history.settings, job.photos.cameras), np.zeros((4, 4))
        shift[:3, 3] = np.subtract(job.space.centre, self.space.centre)
        history.other_cameras = [dataclasses.replace(each, pose=each.pose + shift) for each in self.history.viewpoints]
        tensors = self.field.tensors() | self.see(list(job.photos.pictures.values()))
        return VolumeScene(*_parts(history, job.space, tensors, history.cameras, self.device)), []


class _Trainer(RayTrainer):
    """A step encodes a picture or a few of several members, and renders rays of their other views."""

    burst, kept_share = 4, 0.2

    def __init__(self, prior: PixelPrior, job: Job) -> None:
        settings, own = prior.settings, prior.field.sights
        self._members = members = job.team.share(settings.members)
        count = members * settings.most_inputs
        sights = own._replace(
            cameras=CameraTable.of(job.photos.cameras, job.space, prior.device),
            photos=own.photos.new_zeros(count),
            pictures=own.pictures.repeat(count, 1),
            features=own.features.repeat(count, 1),
            subjects=members,
            subject_of=own.photos.new_zeros(len(job.photos.cameras)),
        )
        self._field = field = PixelField(settings.design(), job.space, prior.field.weights, sights, 1)
        sampler, history = _sampler(field, settings), dataclasses.replace(prior.history)
        super().__init__(VolumeScene(field, sampler, job.space, history, prior.device), settings, job, sampler.boxes)
        self.source = self.source.choosing(members * _TARGET_VIEWS)
        self.samples_per_ray = settings.coarse_samples + settings.fine_samples
        self.shaping = self.shaping._replace(faint=_FAINT_DENSITY)
        self._prior, self._pictures, self._lottery, self._count = prior, job.photos.pictures, Lottery(job), 0
        self._encoder = Learned(prior.encoder, dict.fromkeys(prior.encoder, _ENCODER_RATE))
        self.parameters, self._render = [*self.parameters, *self._encoder.parameters], {}
        for field.views in range(1, settings.most_inputs + 1):
            self._render[field.views] = graphs.repeater(super().step, record=self.recordable)
        self.recordable = False

    def plan(self, progress: float, steps: int) -> float:
        self._lottery.begin(steps)
        self._count = steps
        return super().plan(progress, steps)

    def step(self) -> None:
        field, settings, workers = self._field, self._prior.settings, devices.workers(self._field.device)
        field.views, self._count = 1 + self._count % settings.most_inputs, self._count + 1
        members = self._lottery.members(self._members)
        inputs = self._lottery.views(members, field.views).T.flatten()
        targets = self._lottery.views(members, _TARGET_VIEWS)
        self.source.chosen.copy_(targets.T.flatten())
        subjects = torch.arange(self._members, dtype=torch.int32)[:, None].expand_as(targets)
        field.sights.subject_of[targets.to(field.device)] = subjects.to(field.device)
        field.sights.photos[: len(inputs)].copy_(inputs)
        given = as_input([self._pictures[view] for view in inputs.tolist()], settings.side)
        field.sights.pictures[: given[..., 0].numel()] = given.flatten(0, 2)
        rows = given[..., 0].numel() // 4
        features, d_features = (
            each[:rows].view(len(given), -1).chunk(workers) for each in (field.sights.features, field.d_features)
        )

        def encode(part: tuple[Tensor, Tensor]) -> Any:
            (result,), backward = self._encoder.traced(lambda own: [encoder.encode(own, part[0]).flatten(1)])
            part[1].copy_(result)
            return backward

        encoder, parts = settings.encoder(), list(zip(given.chunk(workers), features, strict=True))
        backwards = threads.side_by_side(encode, parts, workers=workers)
        field.d_features[:rows].zero_()
        self._render[field.views](1)
        pairs = list(zip(backwards, d_features, strict=True))
        for gradients in threads.side_by_side(lambda pair: pair[0](pair[1]), pairs, workers=workers):
            self._encoder.add(gradients)

    def review(self) -> float:
        own = self._prior.field
        for name, values in self._prior.see([next(iter(self._pictures.values()))]).items():
            getattr(own.sights, name).copy_(values)
        own.after_update()
        return super().review()


def _defaults(job: Job) -> Settings:
    gpu, pixels = devices.is_gpu(job.photos.device), max(typical_pinhole(job.photos.cameras)[:2])
    side = min(max(16 * round(pixels / 16), 16), 128 if gpu else 64)
    sizes: dict[str, Any] = _GPU_SIZES if gpu else {"batch": 2**16, "rate": 0.005}
    return Settings(side=side, depth=0.0, tolerance=0.0, exposure=0.0, poses=0.0, **sizes)


def _create(history: History, job: Job) -> PixelPrior:
    history.settings["members"] = min(history.settings["members"], len(job.photos.members))
    settings, generator = Settings(**history.settings), torch.Generator().manual_seed(job.seed)
    poses = poses_of(history.cameras)
    anchor = -np.einsum("nij,ni->j", poses[:, :3, :3], job.space.normalise(poses[:, :3, 3])) / len(poses)
    each, joint = (network.initial_weights(generator, deep=True) for network in settings.design().networks())
    tensors = {_ENCODER + name: tensor for name, tensor in settings.encoder().initial(generator).items()}
    tensors |= {"view_weights": each, "weights": joint, "anchor": torch.tensor(anchor)[None]}
    tensors |= {
        "pictures": torch.zeros(settings.side**2, 4),
        "features": torch.zeros(settings.side**2 // 4, settings.features),
    }
    return PixelPrior(history, job.space, tensors | Family.of(job.photos)._asdict(), job.photos.device)


def _restore(history: History, space: Space, tensors: Mapping[str, Tensor], device: torch.device) -> PixelScene:
    if Family.is_among(tensors):
        return PixelPrior(history, space, tensors, device)
    return VolumeScene(*_parts(history, space, tensors, history.cameras, device))


_PAPER = {"side": 128, "encoder_width": 64, "encoder_blocks": 8, "features": 512, "width": 512, "view_layers": 7}
_PAPER |= {"joint_layers": 4, "frequencies": 6, "coarse_samples": 64, "fine_samples": 96, "members": 4}

METHOD = Method(
    "pixelNeRF: a prior that makes a scene from one picture or a few, with no optimisation",
    Settings,
    _defaults,
    _create,
    _restore,
    lambda prior, job: [Stage(1, lambda: _Trainer(prior, job))],
    paper={**_PAPER, "batch": 2**18, "most_rays": 512, "rate": 1e-4},
    takes="family",
)
