"""Mixture of Volumetric Primitives (Lombardi et al. 2021): a code moves and fills small boxes of voxels."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import max_pool2d, normalize

from rayloom.compute import devices, threads
from rayloom.errors import RayloomError
from rayloom.fields.guides import guides_for
from rayloom.fields.primitive_decoder import Decoder
from rayloom.fields.primitive_scene import PrimitiveScene
from rayloom.geometry.rays import pixels_of
from rayloom.geometry.space import Space
from rayloom.nn.primitives import march_primitives
from rayloom.progress import log
from rayloom.scene.model_file import expect
from rayloom.scene.scene import History
from rayloom.training.autograd import Learned, Tensors
from rayloom.training.batches import LOSS_SCALE, Source
from rayloom.training.bounds import pixels_across
from rayloom.training.pixel_batches import PixelBatch, PixelTrainer, mean_error, remember
from rayloom.training.settings import setting
from rayloom.training.stages import Job, Method, Stage, decayed
from rayloom.volume.marching import MAX_STEPS_ACROSS

_MOST_POINTS, _FEWEST_POINTS = 2**15, 16
_FIRST_STEPS = 64
_CHECKED_VIEWS, _CHECKED_POINTS, _SLACK, _MOST_BESIDE = 16, 2000, 0.01, 0.12
_FOLLOWING_SHARE, _LATE_BIAS = 0.5, 0.15


@dataclass(frozen=True)
class Settings:
    rate: float = setting(0.05, 1e-6, 10, "the highest learning rate")
    batch: int = setting(2**12, 2**4, 2**20, "rays in a step")
    views: int = setting(2, 1, 64, "photographs in a step, each of which is decoded")
    primitives: int = setting(512, 1, 2**13, "boxes")
    voxels: int = setting(8, 2, 32, "along each side of a box")
    code: int = setting(32, 0, 512, "values for each moment; with 0, nothing moves")
    width: int = setting(32, 4, 512, "of the decoder's hidden layer")
    channels: int = setting(16, 4, 64, "that the voxel decoder starts from, for each box")
    steps_across: int = setting(128, 8, MAX_STEPS_ACROSS, "samples across the inner box")
    volume: float = setting(0.01, 0, 100, "the weight of the boxes' total volume")
    tracked: int = setting(1, 0, 1, "1 if meshes move the guide, and 0 if it must learn to move")

    def decoder(self) -> Decoder:
        return Decoder(self.primitives, self.voxels, self.code, self.width, self.channels)


class _Trainer(PixelTrainer):
    """On the CPU, each photograph of a step goes from its code to its gradients on one thread."""

    burst, recordable = 8, False

    def __init__(self, scene: PrimitiveScene, job: Job) -> None:
        self._scene, self._settings = scene, Settings(**scene.history.settings)
        settings, self.source = self._settings, Source.of(job.photos, job.space)
        self._learned = Learned(scene.learned, scene.decoder.rates(tracked=bool(settings.tracked)))
        self.parameters, views = self._learned.parameters, job.team.share(settings.views)
        rays = -(-job.team.share(settings.batch) // views)
        self._batches = [PixelBatch(self.source.choosing(1), part * rays, rays) for part in range(views)]
        times = [camera.time or 0 for camera in job.photos.cameras]
        self._moment_of = np.searchsorted(scene.moments.numpy(), times)
        self._by_time = np.array(sorted(job.photos.held, key=times.__getitem__))
        self._seed, self._first_seed = self.source.chosen.new_zeros(1), job.stream
        self._keys = torch.tensor([1])  # how many key moments have joined
        self._random, self._views = np.random.default_rng(), len(self._by_time)

    def plan(self, progress: float, steps: int) -> float:
        """A guide that must learn to move follows the subject from its first moment on, one moment after another."""
        self._random = np.random.default_rng([self._first_seed, steps])
        if not self._settings.tracked:
            codes = self._scene.learned["codes"]
            reached = min(int(len(codes) * progress / _FOLLOWING_SHARE), len(codes) - 1)
            for key in range(int(self._keys), int(codes[: reached + 1].any(0).sum())):
                self._scene.decoder.hand_over(self._scene.learned, key)
                self._keys += 1
            self._views = max(int((self._moment_of[self._by_time] <= reached).sum()), 1)
        return self._settings.rate * min((steps + self.burst) / _FIRST_STEPS, decayed(progress))

    def _learn(self, task: tuple[PixelBatch, int, float]) -> Sequence[Tensor]:
        scene, (batch, view, jitter) = self._scene, task
        batch.source.chosen.fill_(view)
        batch.draw(self._seed)

        def render(tensors: Tensors) -> list[Tensor]:
            code, eye = tensors["codes"][int(self._moment_of[view])], normalize(batch.rays.origin[0], dim=0)
            boxes = scene.decoder.decode(tensors, scene.skin, code, eye)
            seen = march_primitives(*batch.rays[:2], *boxes, step=scene.step, jitter=jitter)
            x, y, z = boxes.sizes.unbind(1)
            return [*scene.before_backdrop(seen.colour, 1 - seen.opacity), (x * y * z).sum()]

        (*seen, volume), backward = self._learned.traced(render)
        for pixels, d_pixels, values in zip(batch.pixels, batch.d_pixels, seen, strict=False):
            pixels.copy_(values)
            d_pixels.zero_()
        batch.compare()
        return backward(*batch.d_pixels, torch.full_like(volume, self._settings.volume * LOSS_SCALE * batch.count))

    def step(self) -> None:
        self._seed.fill_(int(self._random.integers(2**30)))
        shares = self._random.random(len(self._batches))
        if self._views < len(self._by_time):
            shares = shares**_LATE_BIAS  # the latest have most to learn
        views = self._by_time[(shares * self._views).astype(int)].tolist()
        tasks = list(zip(self._batches, views, self._random.random(len(views)).tolist(), strict=True))
        for gradients in threads.side_by_side(self._learn, tasks, workers=devices.workers(self._scene.device)):
            self._learned.add(gradients)
        remember(self._batches)

    def after_update(self) -> None:
        """Each step decodes anew."""

    def review(self) -> float:
        return mean_error(self._batches)

    def state(self) -> dict[str, Tensor]:
        return super().state() | {"keys": self._keys}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        super().restore(state)
        self._keys.copy_(expect(state, "keys", 1).clamp(min=1))


def _defaults(job: Job) -> Settings:
    if not job.photos.is_object or job.space.boxes > 1:
        raise RayloomError(
            "mvp needs a subject with nothing around it; give it transparency, masks or a plain backdrop"
        )
    if (
        not job.photos.moving
        and len({each.pose.tobytes() for each in job.photos.cameras}) <= len(job.photos.cameras) / 2
    ):
        raise RayloomError('the cameras repeat as in a video, but the frames have no times; add "time" to each')
    device, pixels = job.photos.device, pixels_across(job.space, job.photos.cameras)
    gpu = devices.is_gpu(device)
    voxels = min(max(round(pixels / 16), 4), 20 if gpu else 10)
    views = 2 if gpu else min(max(devices.workers(device), 2), 8)
    return Settings(
        batch=views * (2**16 if gpu else 2**11),
        views=views,
        voxels=voxels,
        steps_across=16 * voxels,
        tracked=int(job.tracks is not None),
    )


def _tracks(job: Job) -> Tensor:
    """(moments, points, 3), with one moment for a point cloud."""
    points = job.tracks
    if points is None:
        cloud = job.surface if job.surface is not None else job.landmarks
        if cloud is None or not len(cloud):
            log.warning("there are neither tracked meshes nor points, so the primitives start all over the space")
            cloud = np.random.default_rng(0).uniform(-1, 1, (_MOST_POINTS, 3))
            cloud = cloud[np.linalg.norm(cloud, axis=1) < 1]
        points = np.random.default_rng(0).permutation(cloud)[None, :_MOST_POINTS]
    inside = (np.abs(points) <= 1).all(2).any(0)
    if inside.sum() < max(_FEWEST_POINTS, points.shape[1] / 10):
        raise RayloomError(
            "too little of the surface lies where the cameras look; give it in the capture's coordinates"
        )
    if job.tracks is not None or job.surface is not None:
        _check_outlines(job, points[:, inside])
    return torch.from_numpy(points[:, inside]).float()


def _check_outlines(job: Job, points: NDArray[np.float64]) -> None:
    """A surface with other axes, as exporters often give it, lies in the right place but beside the subject."""
    photos, within = job.photos, [torch.empty(0, dtype=torch.bool)]
    moments = sorted({camera.time or 0 for camera in photos.cameras})[: len(points)]
    views = [view for view in photos.held if (photos.cameras[view].time or 0) in moments]
    for view in np.random.default_rng(0).permutation(views)[:_CHECKED_VIEWS].tolist():
        camera, outline = photos.cameras[view], photos.silhouette(view).cpu().float()[None]
        some = points[moments.index(camera.time or 0), :: points.shape[1] // _CHECKED_POINTS + 1]
        places = pixels_of(camera, some - job.space.normalise(camera.position))
        x, y = places[((places >= 0) & (places < (camera.width, camera.height))).all(1)].astype(int).T
        slack = max(round(_SLACK * camera.width), 1)
        for window in ((1, 2 * slack + 1), (2 * slack + 1, 1)):
            outline = max_pool2d(outline, window, 1, (window[0] // 2, window[1] // 2))
        within.append(outline[0, y, x] > 0)
    if (beside := photos.mean(~torch.cat(within))) > _MOST_BESIDE:
        raise RayloomError(f"{beside:.0%} of the surface lies beside the subject; crop it, or check its axes")


def _restore(history: History, space: Space, tensors: Mapping[str, Tensor], device: torch.device) -> PrimitiveScene:
    settings = Settings(**history.settings)
    return PrimitiveScene(settings.decoder(), 2 / settings.steps_across, tensors, space, history, device)


def _create(history: History, job: Job) -> PrimitiveScene:
    moments = torch.tensor(sorted({camera.time or 0 for camera in history.cameras}), dtype=torch.float64)
    tracks = _tracks(job)[: None if history.settings["tracked"] else 1]
    guides = guides_for(tracks, min(history.settings["primitives"], tracks.shape[1] // 4))
    history.settings["primitives"] = len(guides.sizes)
    rig = {each.pose.tobytes(): dataclasses.replace(each, time=None) for each in history.cameras}
    history.other_cameras = list(rig.values())
    decoder = Settings(**history.settings).decoder()
    tensors = decoder.initial(guides, moments, torch.Generator().manual_seed(job.seed))
    if not history.settings["tracked"]:
        tensors["codes"] = decoder.key_codes(len(moments))
    tensors |= {"moments": moments, "backdrop": job.photos.backdrop.cpu()}
    return _restore(history, job.space, tensors, job.photos.device)


METHOD = Method(
    "Mixture of Volumetric Primitives: boxes of voxels that a code moves, for videos from several cameras",
    Settings,
    _defaults,
    _create,
    _restore,
    lambda scene, job: [Stage(1, lambda: _Trainer(scene, job))],
    paper={"voxels": 32, "code": 256, "width": 256, "channels": 64, "views": 6, "batch": 2**19, "steps_across": 512},
    takes_surface=True,
    takes_tracks=True,
)
