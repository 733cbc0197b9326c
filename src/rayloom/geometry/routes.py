"""An order in which to visit points, in short hops."""

import itertools

import numpy as np
from numpy.typing import NDArray

from rayloom.geometry.cameras import Array
from rayloom.geometry.level import distances

_ZIGZAG = 2.0  # an order this many times as long as the best one is not the order of shooting
_LONG_HOP = 4.0  # times the median
_MOST_PASSES = 30


def route(points: Array, safe_hop: float) -> list[int]:
    """Indices of all the (count, dimensions) points: in their own order, unless that zigzags.

    Nothing is known of the space that a long hop crosses, so one beyond `safe_hop` goes round by way of other points.
    """
    apart = distances(points, points)
    costs = np.round(apart**2, 9)  # squares favour many short hops; rounding settles ties alike in any world
    given, best = np.arange(len(points)), _untangled(_nearest_first(costs), costs)
    given_hops, best_hops = (apart[order[:-1], order[1:]] for order in (given, best))
    order, hops = (given, given_hops) if given_hops.sum() <= _ZIGZAG * best_hops.sum() else (best, best_hops)
    longest = max(_LONG_HOP * np.median(hops), safe_hop) if len(hops) else 0
    visits = [int(order[0])]
    for start, end in itertools.pairwise(order.tolist()):
        visits += _cheapest_way(costs, start, end) if apart[start, end] > longest else [end]
    return visits


def _nearest_first(costs: Array) -> list[int]:
    order, visited = [0], np.zeros(len(costs), bool)
    for _ in range(len(costs) - 1):
        visited[order[-1]] = True
        order.append(int(np.where(visited, np.inf, costs[order[-1]]).argmin()))
    return order


def _untangled(order: list[int], costs: Array) -> NDArray[np.intp]:
    """Reverses stretches while that lowers the cost (2-opt). A point that is free to reach joins the two ends."""
    costs, tour = np.pad(costs, (0, 1)), np.array([len(order), *order, len(order)])
    for _ in range(_MOST_PASSES):
        before = tour.copy()
        for first in range(1, len(order)):
            lasts, nexts = tour[first:-1], tour[first + 1 :]
            changes = costs[tour[first - 1], lasts] + costs[tour[first], nexts] - costs[lasts, nexts]
            last = first + int(changes.round(8).argmin())
            if changes[last - first] < costs[tour[first - 1], tour[first]] - 1e-8:
                tour[first : last + 1] = tour[first : last + 1][::-1].copy()
        ring = tour[1:-1]  # closed, it may be better cut elsewhere, which no single reversal does
        tour[1:-1] = np.roll(ring, -int(costs[np.roll(ring, 1), ring].argmax()))
        if (tour == before).all():
            break
    return tour[1:-1]


def _cheapest_way(costs: Array, start: int, end: int) -> list[int]:
    """The points after `start`, by Dijkstra's method from the end."""
    totals, onward, settled = costs[end].copy(), np.full(len(costs), end), np.zeros(len(costs), bool)
    while (nearest := int(np.where(settled, np.inf, totals).argmin())) != start:
        settled[nearest] = True
        cheaper = totals[nearest] + costs[nearest] < totals - 1e-8
        totals[cheaper], onward[cheaper] = totals[nearest] + costs[nearest, cheaper], nearest
    way = [int(onward[start])]
    while way[-1] != end:
        way.append(int(onward[way[-1]]))
    return way
