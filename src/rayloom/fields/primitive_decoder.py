"""From a code to a guide mesh, to each primitive's motion about its place on that, and to its voxels."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import cross
from torch.nn.functional import leaky_relu, normalize

from rayloom.fields.guides import Guides
from rayloom.training.autograd import Tensors

_RATES = {"voxels": 1, "latent": 0.05, "hidden": 0.03, "look_hidden": 0.03, "look": 0.02, "kernel": 0.02}
_RATES |= {"pose": 0.03, "motion": 0.003, "codes": 0.01}
_SWAY_RATE, _FIRST_OPACITY = 0.1, 0.3
_LOOK_HIDDEN, _LOOK_CHANNELS = 16, 4
_BOXES_PER_NODE = 8
_CLOCK_SHARE, _CLOCK_SIZE = 0.25, 0.3  # of a code, where meshes give the rest
_MOST_GROWTH = 1.5  # the log of how far the decoder can change a box's size


class Decoded(NamedTuple):
    """As `nn.march_primitives` takes them."""

    centres: Tensor
    axes: Tensor
    sizes: Tensor
    voxels: Tensor


def _cosines(side: int, count: int) -> Tensor:
    """(count, side³) the smoothest of a cube's cosine waves."""
    waves = (torch.arange(side)[:, None] * (torch.arange(side) + 0.5) * (math.pi / side)).cos()
    orders = torch.cartesian_prod(*[torch.arange(side)] * 3)
    x, y, z = waves[orders[orders.square().sum(1).argsort(stable=True)[torch.arange(count) % side**3]]].unbind(1)
    return (x[:, None, None] * y[:, None, :, None] * z[:, :, None, None]).flatten(1)


def _turned(axes: Tensor, turns: Tensor) -> Tensor:
    """By the quaternions (1, turn)."""
    turns = turns[:, None].expand_as(axes)
    across = cross(turns, axes)
    return axes + (across + cross(turns, across)) * (2 / (1 + turns.square().sum(2, keepdim=True)))


class Decoder(NamedTuple):
    boxes: int
    side: int
    code: int
    hidden: int
    channels: int

    @property
    def nodes(self) -> int:
        return -(-self.boxes // _BOXES_PER_NODE)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        boxes, values = self.boxes, 4 * self.side**3
        return {
            "guide": (boxes, 3, 3),
            "guide_basis": (self.code, 9 * boxes),
            "sway": (self.code, 3 * self.nodes),
            "sizes": (boxes, 3),
            "hidden": (self.code, self.hidden),
            "pose": (boxes, 9),
            "motion": (self.hidden, 9 * boxes),
            "latent": (self.hidden, boxes * self.channels),
            "look_hidden": (3 + self.code, _LOOK_HIDDEN),
            "look": (_LOOK_HIDDEN, boxes * _LOOK_CHANNELS),
            "kernel": (self.channels + _LOOK_CHANNELS, values),
            "voxels": (boxes, values),
        }

    def rates(self, *, tracked: bool) -> dict[str, float]:
        return _RATES if tracked else _RATES | {"sway": _SWAY_RATE, "codes": 0}

    def initial(self, guides: Guides, times: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
        """A code starts as the main components of its tracked guide mesh, from which the guide's decoder is solved.
        The rest of it, for what meshes do not show, starts as smooth functions of time."""
        tensors = {name: torch.zeros(shape) for name, shape in self.shapes().items()}
        tensors["guide"], tensors["sizes"] = guides.triangles.mean(0), guides.sizes
        moves = (guides.triangles - tensors["guide"]).flatten(1).double()
        squares, scores = torch.linalg.eigh(moves @ moves.T)
        ranks = min(int((squares > 1e-8 * squares[-1] + 1e-9).sum()), self.code - int(_CLOCK_SHARE * self.code))
        strengths = (squares.flip(0)[:ranks] / squares[-1]) ** 0.25 * len(times) ** 0.5
        orders = torch.arange(1, self.code - ranks + 1)
        clock = (math.pi * times[:, None] * orders).cos() / orders * (orders < len(times))
        clock *= _CLOCK_SIZE if ranks else 1
        scores = scores.flip(1)[:, :ranks]
        tensors["guide_basis"][:ranks] = (scores / strengths).T @ moves
        tensors["codes"] = torch.cat([(scores * strengths).expand(len(times), -1), clock], 1).float()
        for name in ("hidden", "look_hidden"):
            tensors[name].normal_(0, 0.5, generator=generator)
        waves = [_cosines(self.side, -(-count // 4)) for count in (self.channels, 4 * _LOOK_CHANNELS)]
        own = (waves[0][:, None, :, None] * torch.eye(4)[:, None]).flatten(0, 1)[: self.channels]
        tensors["kernel"] = torch.cat([own, waves[1][..., None].expand(-1, -1, 4)]).flatten(1)
        tensors["voxels"].view(self.boxes, -1, 4)[..., 3] = (_FIRST_OPACITY / guides.sizes[:, 2:]).log()
        return tensors

    def key_codes(self, moments: int) -> Tensor:
        """Without meshes, each value of a code stands for a key moment, and those between two are mixed."""
        places = torch.linspace(0, min(self.code, moments) - 1, moments)
        return (1 - (places[:, None] - torch.arange(self.code)).abs()).clamp(min=0)

    def hand_over(self, tensors: Tensors, key: int) -> None:
        """Starts a key moment as the one before it stands."""
        for rows in (tensors["sway"], tensors["hidden"], tensors["look_hidden"][3:]):
            rows[key] = rows[key - 1]

    def skin(self, tensors: Tensors) -> Tensor:
        """(3 · boxes, nodes) how the guide's corners follow some of its places, which are evenly spread."""
        distances = torch.cdist(tensors["guide"].flatten(0, 1), tensors["guide"][: self.nodes, 0])
        return (-(distances / distances.amin(1).max().clamp(min=1e-3)).square()).softmax(1)

    def decode(self, tensors: Tensors, skin: Tensor, code: Tensor, view: Tensor) -> Decoded:
        """For a code (code,), and the unit direction (3,) from the subject to the eye, which changes only colours."""
        sway = skin @ (code @ tensors["sway"]).view(-1, 3)
        guide = tensors["guide"] + (code @ tensors["guide_basis"] + sway.view(-1)).view(-1, 3, 3)
        along, aside = (guide[:, 1:] - guide[:, :1]).unbind(1)
        along, normal = normalize(along), normalize(cross(along, aside))
        axes = torch.stack([along, cross(normal, along), normal], 1)

        hidden = leaky_relu(code @ tensors["hidden"], 0.2)
        shift, turn, growth = (tensors["pose"] + (hidden @ tensors["motion"]).view(-1, 9)).split(3, 1)
        centres = guide[:, 0] + ((shift * tensors["sizes"])[..., None] * axes).sum(1)
        turns = (0.5 * turn[..., None] * axes).sum(1)
        sizes = tensors["sizes"] * (_MOST_GROWTH * (growth / _MOST_GROWTH).tanh()).exp()

        # One transposed convolution, whose kernel and stride are a box, with a bias for each voxel.
        look = leaky_relu(torch.cat([view, code]) @ tensors["look_hidden"], 0.2) @ tensors["look"]
        latent = torch.cat([(hidden @ tensors["latent"]).view(self.boxes, -1), look.view(self.boxes, -1)], 1)
        reaches = torch.ones(len(tensors["kernel"]), 1, 4, device=code.device)
        reaches[self.channels :, :, 3] = 0
        voxels = torch.addmm(tensors["voxels"], latent, (tensors["kernel"].unflatten(1, (-1, 4)) * reaches).flatten(1))
        return Decoded(centres, _turned(axes, turns), sizes, voxels.view(self.boxes, *[self.side] * 3, 4))
