"""What is learned from a family of captures, so that a new member needs only a picture or a few."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from rayloom.geometry.cameras import Camera
from rayloom.geometry.space import Space
from rayloom.scene.model_file import expect
from rayloom.scene.scene import Scene
from rayloom.training.photos import Photos
from rayloom.training.stages import Job, Stage


class Family(NamedTuple):
    """What a prior remembers of its captures.

    Attributes:
        fingerprints: (members,) int64.
        backdrop: (1, 4) as `Photos` has it.
    """

    fingerprints: Tensor
    backdrop: Tensor

    @classmethod
    def of(cls, photos: Photos) -> Self:
        return cls(torch.tensor([member.fingerprint for member in photos.members]), photos.backdrop.cpu())

    @staticmethod
    def is_among(tensors: Mapping[str, Tensor]) -> bool:
        return "fingerprints" in tensors

    @classmethod
    def stored(cls, tensors: Mapping[str, Tensor]) -> Self:
        members = len(tensors["fingerprints"])
        return cls(expect(tensors, "fingerprints", max(members, 1)), expect(tensors, "backdrop", 1, 4).byte())


class Prior(Scene):
    """As a scene, it shows the first member of its family."""

    family: Family

    @abstractmethod
    def space_for(self, cameras: Sequence[Camera]) -> Space:
        """Of the member that these cameras show. Raises RayloomError if they cannot show one."""

    @abstractmethod
    def begin(self, job: Job) -> tuple[Scene, list[Stage]]:
        """The new member that the job's photographs show, with the stages that it still needs, if any."""


class Lottery:
    """Draws this process's members, and views of them. It works on the host, and repeats itself for the same step."""

    def __init__(self, job: Job) -> None:
        spans = [member.views for member in job.photos.members] or [range(len(job.photos.cameras))]
        self._firsts, self._counts = torch.tensor([(span.start, len(span)) for span in spans]).T
        self._own = torch.arange(len(spans))[job.team.rank :: job.team.size]
        self._seed, self._generator = job.stream % 2**32, torch.Generator()

    def begin(self, step: int) -> None:
        self._generator.manual_seed(self._seed + step)

    def members(self, count: int) -> Tensor:
        """All differ, unless there are too few."""
        order = self._own[torch.randperm(len(self._own), generator=self._generator)]
        return order[torch.arange(count) % len(order)]

    def views(self, members: Tensor, each: int) -> Tensor:
        """(members, each)."""
        shares = torch.rand(len(members), each, generator=self._generator)
        return self._firsts[members, None] + (shares * self._counts[members, None]).long()

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)
