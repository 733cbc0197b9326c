"""Every evaluator of fused networks, against plain PyTorch."""

import re
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rayloom.compute import cpu, graphs
from rayloom.compute.arguments import flatten
from rayloom.compute.mlp import choice
from rayloom.compute.mlp.groups import Grouping
from rayloom.compute.mlp.network import EXP_RANGE, Layer, Network, Output
from rayloom.compute.mlp.torch_products import TorchProductEvaluator
from rayloom.compute.mlp.vector_units import VectorUnitEvaluator, backward_module, forward_module

UNTOUCHED = 7.0

PROCESSORS = {
    "avx512": cpu.Processor("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx2,+fma,+f16c,+avx512f"),
    "avx2": cpu.Processor("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma,+f16c"),
    "neon": cpu.Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
}


def radiance_network(colour_layers, width=64):
    layers = [Layer((0,), width), Layer((2,), 16, relu=False), Layer((3, 1), width)]
    layers += [Layer((4 + extra,), width) for extra in range(colour_layers - 1)]
    layers.append(Layer((len(layers) + 1,), 3, relu=False))
    return Network((32, 16), tuple(layers), (Output(3, 1, "exp"), Output(len(layers) + 1, 3, "sigmoid")))


def chain(depth, width):
    layers = (*(Layer((value,), width) for value in range(depth)), Layer((depth,), 3, relu=False))
    return Network((width,), layers, (Output(depth + 1, 3, "sigmoid"),))


# Odd widths, a skip, two outputs of one rectified value, and an input and a layer that no output needs.
ODD_NETWORK = Network(
    (5, 1, 2),
    (Layer((0, 1), 19), Layer((2, 3), 3), Layer((3,), 7, relu=False), Layer((5, 0), 9)),
    (Output(6, 6), Output(6, 2, "sigmoid"), Output(5, 1, "exp")),
)


class Case(NamedTuple):
    """One forward and one backward call."""

    network: Network
    over: int | tuple[int, int] = 150
    gathered: bool = False
    dtype: torch.dtype = torch.float32
    skipped_output: int | None = None
    skipped_d_input: int | None = None


CASES = {
    "radiance": Case(radiance_network(2), (13, 170), gathered=True, dtype=torch.float16, skipped_d_input=1),
    "odd": Case(ODD_NETWORK, skipped_output=0),
}


@st.composite
def random_cases(draw):
    widths = draw(st.lists(st.integers(1, 20), min_size=1, max_size=3))
    inputs, layers, outputs = tuple(widths), [], []
    for _ in range(draw(st.integers(1, 4))):
        sources = draw(st.lists(st.sampled_from(range(len(widths))[::-1]), min_size=1, max_size=2, unique=True))
        layers.append(Layer(tuple(sources), draw(st.integers(1, 40)), draw(st.booleans())))
        widths.append(layers[-1].width)
    for value in [len(widths) - 1, *draw(st.lists(st.integers(len(inputs), len(widths) - 1), max_size=2))]:
        activation = draw(st.sampled_from(["none", "exp", "sigmoid"]))
        outputs.append(Output(value, draw(st.integers(1, widths[value])), activation))
    first, count = draw(st.integers(0, 70)), draw(st.sampled_from([131, 1, 48, 65, 0]))
    return Case(
        Network(inputs, tuple(layers), tuple(outputs)),
        draw(st.sampled_from([(first, first + count), count])),
        draw(st.booleans()),
        draw(st.sampled_from([torch.float32, torch.float16])),
        draw(st.none() | st.integers(0, len(outputs) - 1)),
        draw(st.none() | st.integers(0, len(inputs) - 1)),
    )


def reference(network, weights, inputs, factors=torch.float64):
    """The outputs in float64. Factors are rounded as an evaluator's are, so that both rectify the same values."""

    def rounded(value):
        return value + (value.to(factors) - value).detach()

    values = list(inputs)
    for target, layer in enumerate(network.layers, len(inputs)):
        total = sum(rounded(values[b.source]) @ rounded(b.of(weights)).T for b in network.blocks if b.target == target)
        values.append(total.relu() if layer.relu else total)
    activations = {"none": lambda x: x, "sigmoid": torch.sigmoid, "exp": lambda x: x.clamp(*EXP_RANGE).exp()}
    return [activations[output.activation](values[output.value][:, : output.width]) for output in network.outputs]


def assert_close(actual, expected, tolerance):
    scale = expected.abs().max().item() if expected.numel() else 0.0
    actual = actual.cpu().double().view_as(expected)
    torch.testing.assert_close(actual, expected, rtol=0.0, atol=tolerance * scale + 1e-7)


def check(make, case, factors=torch.float32, device="cpu"):
    """Holds both passes of `make(network, weights)` against the reference, and the rows outside the span unchanged."""
    network, generator = case.network, torch.Generator().manual_seed(0)
    first, end = case.over if isinstance(case.over, tuple) else (0, case.over)
    over = torch.tensor(case.over, dtype=torch.int32, device=device) if isinstance(case.over, tuple) else case.over
    room, span = end + 5, slice(first, end)
    tolerance = 4e-3 if factors == torch.float16 else 2e-5

    def random(width, dtype=torch.float32):
        return torch.randn(room, width, generator=generator).to(dtype)

    def moved(tensors, skipped=None):
        return [None if at == skipped else tensor.squeeze(1).to(device) for at, tensor in enumerate(tensors)]

    def assert_written(actual, expected):
        if actual is not None:
            assert_close(actual[span], expected, max(tolerance, torch.finfo(actual.dtype).eps))
            assert (actual[:first] == UNTOUCHED).all() and (actual[end:] == UNTOUCHED).all()

    weights = network.initial_weights(generator)
    inputs = [random(width, case.dtype) for width in network.inputs]
    evaluator = make(network, weights.to(device))
    evaluator.load()

    outputs = moved([torch.full((room, output.width), UNTOUCHED) for output in network.outputs], case.skipped_output)
    needed = network.needed_for(outputs)
    evaluator.forward(over, [x if at in needed else None for at, x in enumerate(moved(inputs))], outputs)
    results = reference(network, weights.double(), [x[span].double() for x in inputs], factors)
    for output, result in zip(outputs, results, strict=True):
        assert_written(output, result)

    rows = torch.randint(room, (room,), generator=generator, dtype=torch.int32) if case.gathered else None
    d_outputs = [random(output.width) for output in network.outputs]
    d_inputs = moved([torch.full_like(x, UNTOUCHED) for x in inputs], case.skipped_d_input)
    earlier = 0.01 * weights
    d_weights = earlier.to(device, copy=True)
    evaluator.backward(
        over, rows if rows is None else rows.to(device), moved(inputs), moved(d_outputs), d_inputs, d_weights
    )
    leaves = [
        x.double().requires_grad_() for x in (weights, *(x[span if rows is None else rows[span]] for x in inputs))
    ]
    results = reference(network, leaves[0], leaves[1:], factors)
    loss = sum((result * d_output[span]).sum() for result, d_output in zip(results, d_outputs, strict=True))
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
    assert_close(d_weights, earlier + gradients[0], tolerance)
    for d_input, gradient in zip(d_inputs, gradients[1:], strict=True):
        assert_written(d_input, gradient)


def check_groups(make, factors=torch.float32, device="cpu", longest=None):
    """Against a plain loop over the networks. One has no rows, one a single row, and one several tiles."""
    network, generator = ODD_NETWORK, torch.Generator().manual_seed(0)
    tolerance, room, span = 4e-3 if factors == torch.float16 else 2e-5, 260, slice(7, 250)
    weights = torch.stack([network.initial_weights(generator) for _ in range(6)])
    owners = torch.multinomial(torch.tensor([1, 0, 8, 0, 2, 1.0]), room, True, generator=generator).int()
    owners[20] = 3
    inputs = [torch.randn(room, width, generator=generator) for width in network.inputs]
    d_outputs = [torch.randn(room, output.width, generator=generator) for output in network.outputs]
    rows = torch.randperm(room, generator=generator, dtype=torch.int32)

    def looped(weights, inputs, owners):
        each = zip(*(reference(network, own, inputs, factors) for own in weights), strict=True)
        return [torch.stack(results)[owners, range(len(owners))] for results in each]

    def moved(tensors):
        return [tensor.to(device) for tensor in tensors]

    evaluator, grouping = make(network, weights.flatten().to(device)), Grouping(6, room, torch.device(device))
    if longest:
        grouping.longest, grouping.groups = longest, grouping.groups._replace(jobs=torch.zeros(room, 3).int())
    over = torch.tensor([span.start, span.stop], dtype=torch.int32, device=device)
    outputs = moved(torch.full_like(each, UNTOUCHED) for each in d_outputs)
    evaluator.load()
    evaluator.forward(grouping.sort(over, owners.to(device)), moved(inputs), outputs)
    for output, result in zip(outputs, looped(weights.double(), [x.double() for x in inputs], owners), strict=True):
        assert_close(output[span], result[span], tolerance)
        assert (output[: span.start] == UNTOUCHED).all() and (output[span.stop :] == UNTOUCHED).all()

    d_inputs, d_weights = moved(torch.zeros_like(x) for x in inputs), torch.zeros(weights.numel(), device=device)
    groups = grouping.sort(over, *moved([owners, rows]))
    evaluator.backward(groups, rows.to(device), moved(inputs), moved(d_outputs), d_inputs, d_weights)
    leaves = [x.double().requires_grad_() for x in (weights, *(x[rows[span]] for x in inputs))]
    results = looped(leaves[0], leaves[1:], owners[rows[span]])
    loss = sum((result * d_output[span]).sum() for result, d_output in zip(results, d_outputs, strict=True))
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
    for found, wanted in zip([d_weights, *(each[span] for each in d_inputs)], gradients, strict=True):
        assert_close(found, wanted, tolerance)


def test_grouped_networks_equal_a_loop_over_them(device):
    check_groups(choice.evaluator, torch.float16 if device.type == "cuda" else torch.float32, device)
    check_groups(TorchProductEvaluator, torch.float16, device)
    check_groups(TorchProductEvaluator, torch.float16, longest=16)


def check_extremes(make, device="cpu"):
    """Huge features and gradients leave every result finite, and do not disturb the other rows."""
    network, generator, count = radiance_network(2), torch.Generator().manual_seed(0), 70
    evaluator = make(network, network.initial_weights(generator).to(device) * 3)
    evaluator.load()
    inputs = [torch.randn(count, width, generator=generator).to(device) for width in network.inputs]
    d_outputs = [torch.randn(count, width, generator=generator).to(device) * 1e-3 for width in (1, 3)]

    def results():
        outputs, d_weights = [torch.empty_like(d) for d in d_outputs], torch.zeros(network.size, device=device)
        d_features = torch.empty_like(inputs[0], dtype=torch.float16)
        evaluator.forward(count, inputs, outputs)
        evaluator.backward(count, None, inputs, d_outputs, [d_features, None], d_weights)
        return [*outputs, d_features], d_weights

    ordinary, _ = results()
    inputs[0][:4] *= 1e6
    for d_output in d_outputs:
        d_output[2:8] = 1e9
    extreme, d_weights = results()
    assert all(result.isfinite().all() for result in (*extreme, d_weights))
    assert all(torch.equal(before[8:], after[8:]) for before, after in zip(ordinary, extreme, strict=True))


def check_clamped_exp(make, device="cpu"):
    network = Network((1,), (Layer((0,), 1, relu=False),), (Output(1, 1, "exp"),))
    evaluator = make(network, torch.ones(1, device=device))
    evaluator.load()
    inputs = torch.tensor([-100.0, 0.0, 100.0], device=device)
    outputs, d_inputs = torch.empty_like(inputs), torch.empty_like(inputs)
    evaluator.forward(3, [inputs], [outputs])
    evaluator.backward(3, None, [inputs], [torch.full_like(inputs, 1e-3)], [d_inputs], torch.zeros(1, device=device))
    expected = torch.tensor([EXP_RANGE[0], 0.0, EXP_RANGE[1]]).exp()
    torch.testing.assert_close(outputs.cpu(), expected, rtol=1e-5, atol=0.0)
    torch.testing.assert_close(d_inputs.cpu(), 1e-3 * expected, rtol=2e-3, atol=1e-7)


def factors_on(device):
    return torch.float32 if device.type == "cpu" else torch.float16


def in_parts(network, weights, dtype=torch.float16):
    evaluator = TorchProductEvaluator(network, weights, dtype)
    evaluator.rows_at_once = 50
    return evaluator


@pytest.mark.parametrize("name", CASES)
def test_chosen_evaluator_matches_reference(name, device):
    check(choice.evaluator, CASES[name], factors_on(device), device)


@pytest.mark.parametrize("over", [0, (9, 9), (0, 1), (3, 1000)])
def test_spans_of_any_length(over, device):
    check(choice.evaluator, CASES["radiance"]._replace(over=over), factors_on(device), device)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("processor", PROCESSORS)
def test_every_register_block_matches_reference(processor, name):
    check(lambda network, weights: VectorUnitEvaluator(network, weights, PROCESSORS[processor]), CASES[name])


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("factors", [torch.float32, torch.float16])
def test_torch_products_match_reference(factors, name, device):
    check(lambda network, weights: in_parts(network, weights, factors), CASES[name], factors, device)


@settings(max_examples=10)
@given(random_cases(), st.sampled_from(list(PROCESSORS.values())))
def test_random_networks_on_vector_units(case, processor):
    check(lambda network, weights: VectorUnitEvaluator(network, weights, processor), case)


@given(random_cases())
def test_random_networks_on_torch_products(case):
    check(in_parts, case, torch.float16)


@pytest.mark.parametrize(("depth", "width"), [(4, 128), (9, 64)])
def test_deep_networks_match_reference(depth, width, device):
    check(choice.evaluator, Case(chain(depth, width), (13, 400), gathered=True), factors_on(device), device)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@settings(max_examples=10)
@given(random_cases())
def test_random_networks_on_a_gpu(case):
    check(choice.evaluator, case, torch.float16, "cuda")


@pytest.mark.parametrize("make", [choice.evaluator, in_parts])
def test_exp_is_clamped_but_keeps_its_slope(make, device):
    check_clamped_exp(make, device)


def test_large_values_saturate_in_float16(device):
    check_extremes(in_parts, device)
    if device.type == "cuda":
        check_extremes(choice.evaluator, device)


@pytest.mark.parametrize("make", [VectorUnitEvaluator, lambda *both: in_parts(*both, torch.float32)])
def test_gradients_match_finite_differences(make):
    network, generator, count, step = ODD_NETWORK, torch.Generator().manual_seed(1), 6, 1e-3
    weights = network.initial_weights(generator)
    inputs = [torch.randn(count, width, generator=generator) for width in network.inputs]
    d_outputs = [torch.randn(count, output.width, generator=generator) for output in network.outputs]
    evaluator = make(network, weights)

    def loss():
        outputs = [torch.empty_like(d_output) for d_output in d_outputs]
        evaluator.load()
        evaluator.forward(count, inputs, outputs)
        return sum((output.double() * d_output).sum() for output, d_output in zip(outputs, d_outputs, strict=True))

    d_weights, d_inputs = torch.zeros_like(weights), [torch.empty_like(x) for x in inputs]
    evaluator.load()
    evaluator.backward(count, None, inputs, d_outputs, d_inputs, d_weights)
    for tensor, gradient in zip([weights, *inputs], [d_weights, *d_inputs], strict=True):
        flat, slopes = tensor.view(-1), []
        for at, value in enumerate(flat.tolist()):
            flat[at] = value + step
            above = loss()
            flat[at] = value - step
            slopes.append((above - loss()) / (2 * step))
            flat[at] = value
        assert_close(gradient, torch.stack(slopes), 2e-3)


def test_a_graph_follows_its_span_and_its_weights(device):
    network = radiance_network(1)
    weights, span = torch.zeros(network.size, device=device), torch.zeros(2, dtype=torch.int32, device=device)
    features, density = torch.randn(300, 32, device=device), torch.zeros(300, device=device)
    evaluator = choice.evaluator(network, weights)
    if not evaluator.recordable:
        pytest.skip("this GPU has no fused kernels")
    graph = graphs.Graph(lambda: (evaluator.load(), evaluator.forward(span, [features, None], [density, None])))
    weights.copy_(network.initial_weights())
    span.copy_(torch.tensor([100, 300]))
    graph.replay()
    expected, _ = reference(network, weights.cpu().double(), [features.cpu().double(), torch.zeros(300, 16).double()])
    assert_close(density[100:], expected[100:], 4e-3)
    assert not density[:100].any()


@pytest.mark.parametrize(
    ("processor", "instruction"),
    [("avx512", r"vfmadd\w+ps\s.*zmm"), ("avx2", r"vfmadd\w+ps\s.*ymm"), ("neon", r"fmla\s+v\d+\.4s")],
)
def test_products_cross_compile_to_vector_instructions(processor, instruction):
    network, target = radiance_network(1), PROCESSORS[processor]
    inputs, outputs = (torch.empty(1, 32).half(), torch.empty(1, 16).half()), (torch.empty(1), torch.empty(1, 3))
    weights = torch.empty(network.size)
    for write, arguments in [
        (forward_module, ((0, 1), None, inputs, outputs, weights)),
        (backward_module, ((0, 1), None, None, inputs, outputs, (inputs[0], None), weights, weights, weights)),
    ]:
        module = cpu.optimised(write(network, flatten(arguments, [], set()), target), target)
        assembly = target.machine().emit_assembly(module)
        assert len(re.findall(instruction, assembly)) >= 12 * len(network.blocks)
