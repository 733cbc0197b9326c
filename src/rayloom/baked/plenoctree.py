"""PlenOctrees (Yu et al. 2021): an octree whose leaves are constant, so a ray takes one exact segment in each.

Each nested box has its own root, which spans the next power of two from the box's low corner.
"""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rayloom.baked.cells import Cells
from rayloom.baked.harmonic_voxels import Tree
from rayloom.baked.volume import HarmonicVolume
from rayloom.baked.walking import CUTOFF, Leg, leaving, voxel_ahead
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, dot, function, largest, to_int, vector
from rayloom.geometry.boxes import reciprocal
from rayloom.scene.protocols import Pixels


class Nodes(NamedTuple):
    """The first nodes are the boxes' roots.

    Attributes:
        children: (8 nodes,) int32, at 8 node + 4 x + 2 y + z: a node if positive, the leaf in row -1 - child if
            negative, and an empty leaf if zero.
        parents: (nodes,) int32, the place in `children` of each.
        depth: a root is 2^depth voxels across.
    """

    children: Buffer
    parents: Buffer
    depth: int


@kernel
def interleave(row: int, voxels: Buffer, depth: int, keys: Buffer) -> None:
    """A voxel's box, and then its octant on each level."""
    key, voxel = voxels[row].x + 0, vector(voxels[row].y, voxels[row].z, voxels[row].w)
    for shift in range(depth - 1, -1, -1):
        key = 8 * key + _octant(voxel, shift)
    keys[row] = key


def build_nodes(cells: Cells) -> Nodes:
    """From the leaves upwards."""
    depth, device = (cells.side - 1).bit_length(), cells.device
    keys = torch.empty(cells.count, dtype=torch.int64, device=device)
    interleave(cells.count, cells.voxels(), depth, keys)
    keys, rows = keys.sort()
    entries, count = (-1 - rows).int(), cells.boxes
    links = []
    for level in range(depth):
        octants = keys & 7
        if level < depth - 1:
            keys, owners = (keys >> 3).unique_consecutive(return_inverse=True)
            links.append((8 * (owners + count) + octants, entries))
            entries, count = torch.arange(count, count + len(keys), dtype=torch.int32, device=device), count + len(keys)
        else:
            links.append((keys, entries))
    children, parents = (torch.zeros(size, dtype=torch.int32, device=device) for size in (8 * count, count))
    for level, (places, entries) in enumerate(links):
        children[places] = entries
        if level:
            parents[entries] = places.int()
    return Nodes(children, parents, depth)


@function
def _octant(voxel: Vector, shift: int) -> int:
    return dot(voxel >> shift & 1, vector(4, 2, 1))


@function
def _descend(nodes: Nodes, node: int, shift: int, voxel: Vector) -> tuple[int, int, int]:
    """From a node whose children are 2^shift voxels wide, to the one above the voxel's leaf; and that leaf."""
    child = nodes.children[8 * node + _octant(voxel, shift)]
    while child > 0:
        node, shift = child, shift - 1
        child = nodes.children[8 * node + _octant(voxel, shift)]
    return node, shift, child


@function
def walk(form: Any, leg: Leg, visit: Any, task: Any, seen: Pixels) -> Pixels:
    """The next leaf is mostly a close relative, so the search goes up from the last one, not down from the root."""
    nodes, inverse, t = form.nodes, reciprocal(leg.direction), leg.first
    node, shift, last = leg.box, nodes.depth - 1, voxel_ahead(form.lattice, leg, t)
    while t < leg.length and seen.transmittance >= CUTOFF:
        voxel = voxel_ahead(form.lattice, leg, t)
        changed = largest(voxel ^ last)
        while changed >> shift > 1:
            node, shift = nodes.parents[node] >> 3, shift + 1
        node, shift, leaf = _descend(nodes, node, shift, voxel)
        end = leaving(leg, inverse, t, voxel >> shift << shift, 1 << shift)
        if leaf < 0:
            seen = visit(form, task, seen, -1 - leaf, leg, t, end - t)
        t, last = end, voxel
    return seen


@function
def locate(form: Any, box: int, point: Vector) -> tuple[bool, int]:
    leaf = _descend(form.nodes, box, form.nodes.depth - 1, to_int(point))[2]
    return leaf < 0, -1 - leaf


class PlenOctree(HarmonicVolume):
    summary = "PlenOctrees: an octree with spherical harmonics in its leaves"

    @cached_property
    def nodes(self) -> Nodes:
        return build_nodes(self.cells)

    def form_over(self, rows: Tensor) -> Tree:
        return Tree(self.lattice, self.sky, rows, walk, locate, self.nodes)
