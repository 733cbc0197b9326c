import threading
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rayloom.compute import cache, devices, graphs
from rayloom.compute.arguments import Constant
from rayloom.compute.kernels import kernel
from rayloom.compute.language import (
    accumulate,
    arange,
    bit_mask,
    clamp,
    count_bits,
    exp,
    function,
    group_sums,
    log,
    normalised,
    reserve,
    running_sums,
    spread,
    sqrt,
    uniform,
    vector,
)
from rayloom.errors import RayloomError


class Line(NamedTuple):
    origin: torch.Tensor
    direction: torch.Tensor
    length: float


@kernel
def walk(index, line, repeats, offset, backwards, ends):
    end = line.origin[index]
    for _ in range(repeats):
        end += line.length * normalised(line.direction[index])
    if offset is not None:
        end += offset[index]
    ends[index] = -end if backwards else end


@kernel
def add(index, values, amount):
    values[index] += amount


@kernel
def add_mirrored(index, source, count, target):
    target[index] += source[count - 1 - index]


@pytest.mark.parametrize(("with_offset", "backwards"), [(False, False), (True, True)])
def test_records_vectors_and_constants(device, with_offset, backwards):
    origin, direction, offset, ends = torch.randn(4, 1000, 3, device=device)
    walk(1000, Line(origin, direction, 0.25), Constant(2), offset if with_offset else None, backwards, ends)
    expected = origin + 0.5 * direction / direction.norm(dim=1, keepdim=True) + with_offset * offset
    torch.testing.assert_close(ends, -expected if backwards else expected)


def test_functions_match_pytorch(device):
    @kernel
    def evaluate(index, values, results):
        x = values[index]
        results[index] = vector(exp(x), log(x * x), sqrt(x * x), clamp(x, -1.0, 2.0))

    x, results = torch.linspace(-30, 30, 1000, device=device), torch.empty(1000, 4, device=device)
    evaluate(1000, x, results)
    expected = torch.stack([x.exp(), (x * x).log(), x.abs(), x.clamp(-1, 2)], 1)
    torch.testing.assert_close(results, expected, rtol=1e-5, atol=1e-6)
    evaluate(1, torch.full((1,), torch.nan, device=device), results)
    assert results[0, 3] == -1


def test_operations_across_lanes(device):
    @kernel
    def evaluate(index, values, sums, groups, spreads, masks):
        row = values[index]
        sums[index], groups[index] = running_sums(row), group_sums(row, groups[index])
        spreads[index] = spread(groups[index], row)
        masks[index] = vector(bit_mask(row > 0.0), count_bits(bit_mask(row > 0.0)))

    values, sums, spreads = torch.randn(3, 50, 8, device=device)
    groups, masks = torch.empty(50, 2, device=device), torch.empty(50, 2, dtype=torch.int32, device=device)
    evaluate(50, values, sums, groups, spreads, masks)
    torch.testing.assert_close(sums, values.cumsum(1))
    torch.testing.assert_close(spreads, values.view(50, 2, 4).sum(2).repeat_interleave(4, 1))
    assert masks[:, 0].tolist() == ((values.cpu() > 0) * 2 ** torch.arange(8)).sum(1).tolist()
    assert masks[:, 1].tolist() == (values > 0).sum(1).tolist()


def test_halves_and_bytes_convert(device):
    @kernel
    def scale(index, source, target):
        target[index] = source[index] / 255.0

    source = torch.randint(256, (300, 4), dtype=torch.uint8, device=device)
    target = torch.empty(300, 4, dtype=devices.compact_float(device), device=device)
    scale(300, source, target)
    torch.testing.assert_close(target, (source / 255).to(target.dtype))


def test_random_numbers_are_uniform_and_unrelated(device):
    @kernel
    def draw(index, seed, values):
        values[index] = uniform(seed, index, arange(4))

    values = torch.empty(2, 40000, 4, device=device)
    draw(40000, 1, values[0]), draw(40000, 2, values[1])
    assert values.min() >= 0 and values.max() < 1
    assert (values.histc(10, 0, 1) / 32000 - 1).abs().max() < 0.03
    columns = torch.cat([values[0], values[1], values[0].roll(1, 0)], 1)
    assert (torch.corrcoef(columns.T).cpu() - torch.eye(12)).abs().max() < 0.03


def test_reserved_slots_are_all_different(device):
    @kernel
    def claim(index, amounts, span, sums):
        if amounts[index] >= 0:  # so that only some of a warp's threads take part
            first = reserve(span, amounts[index])
            for slot in range(first, first + amounts[index]):
                accumulate(sums, slot, vector(1.0, 2.0, 3.0, 4.0))

    amounts = torch.randint(-5, 9, (100000,), dtype=torch.int32, device=device)
    amounts[::1000] = 777
    count = int(amounts.clamp(min=0).sum())
    span, sums = torch.zeros(2, dtype=torch.int32, device=device), torch.zeros(count, 4, device=device)
    claim(len(amounts), amounts, span, sums)
    assert span.tolist() == [0, count] and (sums.cpu() == torch.tensor([1.0, 2, 3, 4])).all()


@given(st.integers(0, 3000), st.integers(0, 3000))
def test_a_span_reaches_each_of_its_indices_once(first, end):
    values = torch.zeros(3000)
    add(torch.tensor([first, end], dtype=torch.int32), values, 1.0)
    assert values.tolist() == [first <= index < end for index in range(3000)]


def test_a_graph_runs_only_on_replay_and_follows_its_tensors(device):
    values, span = torch.zeros(5000, device=device), torch.tensor([0, 10], dtype=torch.int32, device=device)
    graph = graphs.Graph(lambda: add(span, values, 1.0))
    assert not values.any()
    graph.replay(3)
    span[1] = 5000
    graph.replay()
    assert values[:10].tolist() == [4] * 10 and (values[10:] == 1).all()


def test_each_launch_sees_all_of_the_one_before(device):
    count = 50000
    first, second = torch.zeros(2, count, device=device)

    def step():
        graphs.each(first.chunk(5), lambda part: add(len(part), part, 1.0))
        add_mirrored(count, first, count, second)

    graphs.Graph(step).replay(500)
    assert (second == 500 * 501 / 2).all()


def test_several_callers_at_once():
    values = torch.zeros(4, 20000)
    callers = [threading.Thread(target=lambda r=row: [add(20000, r, 1.0) for _ in range(200)]) for row in values]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert (values == 200).all()


@pytest.mark.parametrize(
    ("values", "error"),
    [(torch.zeros(8)[::2], ValueError), (torch.zeros(2, 2, 2), ValueError), (torch.zeros(4).double(), TypeError)],
)
def test_unsuitable_tensors_are_refused(values, error):
    with pytest.raises(error, match="kernels take"):
        add(1, values, 1.0)


def test_the_cache_builds_once_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYLOOM_CACHE", str(tmp_path))
    builds = []

    def fetch():
        return cache.cached("code", (1,), lambda: builds.append(1) or b"machine code")

    assert (fetch(), fetch(), len(builds)) == (b"machine code", b"machine code", 1)
    (stored,) = tmp_path.iterdir()
    stored.write_bytes(stored.read_bytes()[:-3])
    assert (fetch(), len(builds)) == (b"machine code", 2)
    monkeypatch.setenv("RAYLOOM_CACHE", str(stored / "not a folder"))
    assert fetch() == b"machine code"


GAIN = 2.0


@function
def amplified(value):
    return GAIN * value


def test_cached_code_follows_the_constants_of_the_functions_that_it_calls(monkeypatch):
    def source(index, values):
        values[index] = amplified(values[index])

    values = torch.ones(1)
    kernel(source)(1, values)
    monkeypatch.setitem(globals(), "GAIN", 5.0)
    kernel(source)(1, values)
    assert values.item() == 10


@pytest.mark.parametrize("name", ["gpu", "cuda:x", "cuda:", "cuda:99", "mps", ""])
def test_unknown_devices_are_refused(name):
    with pytest.raises(RayloomError):
        devices.choose(name)


def test_a_gpu_without_the_extra_says_how_to_add_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    monkeypatch.setattr(devices.cuda, "MODULE", "a_module_that_is_not_installed")
    assert devices.choose() == torch.device("cpu")
    assert "[cuda]" in devices.unused_gpu()
    with pytest.raises(RayloomError, match=r"pip install .*\[cuda\]"):
        devices.choose("cuda")


@function
def added(left, right):
    return left + right


@function
def multiplied(left, right):
    return left * right


class Operation(NamedTuple):
    apply: object
    operand: np.ndarray


@kernel
def operate(index, operation, values):
    values[index] = operation.apply(values[index], operation.operand)


def test_functions_and_vectors_are_arguments(device):
    values = torch.ones(2, 3, device=device)
    operate(2, Operation(added, np.array([1.5, -2, 3])), values)
    operate(2, Operation(multiplied, np.array([2, 3, -1])), values)
    assert values.tolist() == [[5, -3, -4]] * 2
