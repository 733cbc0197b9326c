"""Which pairs of shots are worth matching: a fixed number for each, so that the cost grows with their count."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

Pair = tuple[int, int]  # indices of shots, the smaller first
Descriptors = Callable[[int], NDArray[np.uint8]]  # (features, 128) for a shot's index

_WORDS = 64
_VOCABULARY_SAMPLES = 30_000
_CLUSTERING_ROUNDS = 8


def in_sequence(count: int, reach: int) -> set[Pair]:
    return {(first, second) for first in range(count) for second in range(first + 1, min(first + reach + 1, count))}


def most_alike(likeness: NDArray[np.floating], partners: int, known: set[Pair]) -> set[Pair]:
    """For each shot, its pairs with the `partners` that are most like it, apart from the pairs already `known`."""
    likeness = likeness.copy()
    np.fill_diagonal(likeness, -np.inf)
    for first, second in known:
        likeness[first, second] = likeness[second, first] = -np.inf
    best = np.argsort(-likeness, axis=1, kind="stable")[:, :partners].tolist()
    return {(min(a, b), max(a, b)) for a, row in enumerate(best) for b in row if likeness[a, b] > -np.inf}


def largest_group(overlapping: Iterable[Pair], count: int) -> list[int]:
    """The most shots that chains of these pairs join."""
    group = np.arange(count)
    for first, second in overlapping:
        group[group == group[second]] = group[first]
    return np.flatnonzero(group == np.bincount(group).argmax()).tolist()


def likeness(descriptors: Descriptors, count: int) -> NDArray[np.float32]:
    """(count, count) cosines between VLAD vectors (Jégou et al. 2010), whose words are learnt from these shots."""
    random = np.random.default_rng(0)
    share = _VOCABULARY_SAMPLES // count + 1
    samples = np.concatenate([random.permutation(descriptors(index))[:share] for index in range(count)])
    if len(samples) < _WORDS:
        return np.zeros((count, count), np.float32)
    words = random.permutation(samples)[:_WORDS].astype(np.float32)
    for _ in range(_CLUSTERING_ROUNDS):
        residuals, members = _residuals(samples, words)
        words += residuals / members.clip(min=1)[:, None]
    # Normalised word by word, or one repeated texture would outweigh the rest of a picture.
    vectors = np.stack([_unit(_unit(_residuals(descriptors(index), words)[0]).ravel()) for index in range(count)])
    return vectors @ vectors.T


def _residuals(
    descriptors: NDArray[np.uint8], words: NDArray[np.float32]
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """For each word, the sum of its nearest descriptors' offsets from it, and their number."""
    values = descriptors.astype(np.float32)
    nearest = (values @ words.T - np.square(words).sum(axis=1) / 2).argmax(axis=1)
    membership = np.eye(len(words), dtype=np.float32)[nearest]
    members = membership.sum(axis=0)
    return membership.T @ values - members[:, None] * words, members


def _unit(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-9)
