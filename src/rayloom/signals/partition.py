"""A quadtree or an octree of blocks, and ACORN's integer program that adapts it."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# The error that is expected of a parent, and of all children together, beside that of the blocks that they replace.
_MERGED_ERROR, _SPLIT_ERROR = 4.2 / 4, 0.23 * 4
_GOOD_ENOUGH = 1e-4  # of the best objective


class Block(NamedTuple):
    """One of the 2^level cells along each axis."""

    level: int
    cell: tuple[int, ...]

    @property
    def parent(self) -> "Block":
        return Block(self.level - 1, tuple(along // 2 for along in self.cell))

    @property
    def children(self) -> list["Block"]:
        cells = itertools.product(*((2 * along, 2 * along + 1) for along in self.cell))
        return [Block(self.level + 1, cell) for cell in cells]

    def within(self, depth: int) -> tuple[slice, ...]:
        """Its cells in a grid of that level."""
        shift = depth - self.level
        return tuple(slice(along << shift, along + 1 << shift) for along in self.cell)


Matters = Callable[[Block], bool]  # false for a block that is pruned, and costs nothing


def even_blocks(dimensions: int, depth: int, budget: int, matters: Matters) -> list[Block]:
    """Those that matter are all of one size: the smallest that the budget allows."""
    blocks = [Block(0, (0,) * dimensions)]
    for _ in range(depth):
        finer = [part for block in blocks for part in (block.children if matters(block) else [block])]
        if sum(map(matters, finer)) > budget:
            break
        blocks = finer
    return blocks


def adapted(
    blocks: Sequence[Block], errors: Mapping[Block, float], depth: int, budget: int, matters: Matters
) -> list[Block]:
    """Lets each block stay, split, or merge with all of its siblings, for the least expected error within the budget.

    Args:
        errors: summed over each block that matters, and so weighted by its area.
    """
    from scipy import optimize, sparse  # type: ignore[import-untyped]

    families = defaultdict(list)
    for number, block in enumerate(blocks):
        families[block.parent].append(number)
    # Each choice: the blocks that it settles, what takes their place, and its error beside theirs.
    choices = [([number], [block], 1.0) for number, block in enumerate(blocks)]
    choices += [([n], b.children, _SPLIT_ERROR) for n, b in enumerate(blocks) if b.level < depth and matters(b)]
    choices += [(ns, [p], _MERGED_ERROR) for p, ns in families.items() if len(ns) == 2 ** len(p.cell)]
    costs = np.array([factor * sum(errors.get(blocks[n], 0) for n in settled) for settled, _, factor in choices])
    pairs = [(number, column) for column, (settled, _, _) in enumerate(choices) for number in settled]
    settles = sparse.csr_array((np.ones(len(pairs)), np.transpose(pairs)), (len(blocks), len(choices)))
    sizes = [sum(map(matters, result)) for _, result, _ in choices]
    solution = optimize.milp(
        costs / (costs.mean() or 1),
        constraints=[optimize.LinearConstraint(settles, 1, 1), optimize.LinearConstraint(sizes, 0, budget)],
        integrality=1,
        bounds=optimize.Bounds(0, 1),
        options={"mip_rel_gap": _GOOD_ENOUGH},
    )
    return [block for (_, result, _), taken in zip(choices, solution.x, strict=True) if taken > 0.5 for block in result]


def block_numbers(blocks: Sequence[Block], dimensions: int, depth: int) -> NDArray[np.int32]:
    """For each cell of the finest level, the place of its block among these; -1 where there is none."""
    numbers = np.full((2**depth,) * dimensions, -1, np.int32)
    for number, block in enumerate(blocks):
        numbers[block.within(depth)] = number
    return numbers
