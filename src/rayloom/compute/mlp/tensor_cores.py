"""Fused networks on NVIDIA GPUs from sm_80 on: float16 products with float32 sums, in kernels that Triton compiles."""

import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from rayloom.compute import cache, cuda, graphs
from rayloom.compute.arguments import Constant, Signature, pack
from rayloom.compute.emitter import LARGEST_HALF
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, clamp
from rayloom.compute.mlp.groups import Over, split
from rayloom.compute.mlp.network import Network
from rayloom.compute.mlp.tensor_cores_source import Source, backward_source, forward_source, padded, streams

if TYPE_CHECKING:
    from rayloom.compute.mlp.tensor_cores_compiler import Compiled

PACKAGE = "triton"
OLDEST_ARCHITECTURE = 80

Writer = Callable[[Network, Signature, int], Source]


class Plan(NamedTuple):
    """A block of `warps` takes `tile` rows at a time."""

    tile: int
    warps: int


PLANS = (Plan(64, 4), Plan(128, 8), Plan(16, 8))  # fastest first; the last needs the least memory
STREAMING_PLANS = (Plan(128, 8), Plan(64, 8), Plan(16, 8))  # a tile costs a pass over all weights, so large ones win

_HARMLESS_SPILL_BYTES = 64  # cheaper than a later plan's repeated or narrower products
WIDEST_STREAMED = 128  # the gradient of a wider layer would not fit in the registers

# What one multiprocessor holds.
_SHARED_KIB = {80: 164, 87: 164, 90: 228, 100: 228, 103: 228}
_LEAST_SHARED_KIB, _RESERVED_BYTES_PER_BLOCK = 100, 1024
_REGISTERS, _REGISTER_GRAIN, _THREADS, _TENSOR_MEMORY_COLUMNS = 2**16, 8, 1536, 512


def shared_limit(architecture: int) -> int:
    """The bytes of shared memory that one block may have."""
    return 1024 * _SHARED_KIB.get(architecture, _LEAST_SHARED_KIB) - _RESERVED_BYTES_PER_BLOCK


def fits(network: Network, architecture: int) -> bool:
    """Whether the last plan is sure to launch, whatever tensors it is given."""
    network = padded(network)
    # Each weight, value and gradient may lie in shared memory twice, as it is and transposed.
    at_once = max(block.rows * block.columns for block in network.blocks) if streams(network) else network.size
    halves = 2 * (at_once + (1 if streams(network) else 2) * PLANS[-1].tile * sum(network.widths))
    narrow = max(network.widths) <= WIDEST_STREAMED or not streams(network)
    small_enough = narrow and 2 * halves <= shared_limit(architecture)
    return architecture >= OLDEST_ARCHITECTURE and small_enough


def resident_blocks(code: "Compiled", architecture: int) -> int:
    """How many blocks one multiprocessor runs at once. More would only load the weights again."""
    registers = _REGISTER_GRAIN * math.ceil(code.registers / _REGISTER_GRAIN)
    return min(
        _THREADS // code.threads,
        _REGISTERS // (registers * code.threads),
        (shared_limit(architecture) + _RESERVED_BYTES_PER_BLOCK) // (code.shared_bytes + _RESERVED_BYTES_PER_BLOCK),
        _TENSOR_MEMORY_COLUMNS // max(code.tensor_memory_columns, 1),
    )


def best_plan(write: Writer, network: Network, signature: Signature, architecture: int) -> tuple[Plan, "Compiled"]:
    """The first plan that launches and hardly spills, or else the one that spills least. Needs no GPU."""
    from rayloom.compute.mlp.tensor_cores_compiler import compiled

    launchable = []
    for plan in STREAMING_PLANS if streams(network) else PLANS:
        code = compiled(write(network, signature, plan.tile), architecture, plan.warps)
        if resident_blocks(code, architecture):
            launchable.append((plan, code))
            if code.spilled_bytes <= _HARMLESS_SPILL_BYTES or streams(network):
                break
    if not launchable:
        raise ValueError(f"{network} does not fit in the shared memory of sm_{architecture}")
    return min(launchable, key=lambda pair: pair[1].spilled_bytes)


class Built(NamedTuple):
    binary: cuda.Binary
    tile: int
    resident_blocks: int
    word_count: int


def built(write: Writer, network: Network, signature: Signature, architecture: int) -> Built:
    """Imports Triton only if the cache does not have the result."""

    def build() -> bytes:
        plan, code = best_plan(write, network, signature, architecture)
        facts = code.threads, code.shared_bytes, plan.tile, resident_blocks(code, architecture), code.word_count
        return json.dumps(facts).encode() + b"\n" + code.cubin

    inputs = (write(network, signature, PLANS[0].tile), PLANS, STREAMING_PLANS, architecture, cache.version(PACKAGE))
    header, cubin = cache.cached("mlp", inputs, build).split(b"\n", 1)
    threads, shared_bytes, *facts = json.loads(header)
    return Built(cuda.Binary(cubin, threads, shared_bytes), *facts)


@functools.cache
def _load(write: Writer, network: Network, signature: Signature, device: torch.device) -> tuple[Built, cuda.Loaded]:
    code = built(write, network, signature, cuda.architecture(device))
    return code, cuda.Loaded(code.binary, device)


@kernel
def scatter_halves(index: int, source: Buffer, places: Buffer, size: int, padded_size: int, target: Buffer) -> None:
    network, within = divmod(index, size)
    target[network * padded_size + places[within]] = clamp(source[index], -LARGEST_HALF, LARGEST_HALF)


def _in_vectors(flat: Tensor) -> Tensor:
    """Rows of up to 16 bytes, so that the tensor's layout shows how well it is aligned."""
    return flat.view(-1, math.gcd(len(flat), 16 // flat.itemsize))


@functools.cache
def _places_in_padded(network: Network, device: torch.device) -> Tensor:
    whole = padded(network)
    positions = torch.arange(whole.size, dtype=torch.int32)
    pairs = zip(network.blocks, whole.blocks, strict=True)
    return torch.cat([outer.of(positions)[: inner.rows, : inner.columns].flatten() for inner, outer in pairs]).to(
        device
    )


class TensorCoreEvaluator:
    """For networks that `fits` accepts. Values and gradients beyond float16's range saturate."""

    recordable = True

    def __init__(self, network: Network, weights: Tensor) -> None:
        self.network, self.weights = network, weights
        self._places = _places_in_padded(network, weights.device)
        self._sizes = Constant(network.size), padded(network).size
        self._halves = weights.new_zeros(len(weights) // network.size * padded(network).size, dtype=torch.float16)

    def load(self) -> None:
        scatter_halves(len(self.weights), self.weights, self._places, *self._sizes, self._halves)

    def forward(self, over: Over, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor | None]) -> None:
        self._launch(forward_source, over, tuple(inputs), tuple(outputs))

    def backward(
        self,
        over: Over,
        rows: Tensor | None,
        inputs: Sequence[Tensor],
        d_outputs: Sequence[Tensor],
        d_inputs: Sequence[Tensor | None],
        d_weights: Tensor,
    ) -> None:
        tensors = (rows, tuple(inputs), tuple(d_outputs), tuple(d_inputs), _in_vectors(d_weights))
        self._launch(backward_source, over, *tensors)

    def _launch(self, write: Writer, over: Over, *tensors: Any) -> None:
        signature, words, device, arguments = pack("a network", *split(over), *tensors, _in_vectors(self._halves))
        code, loaded = _load(write, self.network, signature, device)
        most = code.resident_blocks * cuda.multiprocessors(device)
        blocks = max(1, min(most, math.ceil(over / code.tile))) if isinstance(over, int) else most
        unused_scratch = [0] * (code.word_count - len(words))
        graphs.submit(graphs.Launch(device, loaded, words + unused_scratch, blocks, arguments))
