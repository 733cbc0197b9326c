"""The tensor-core kernels without a GPU: their numbers in Triton's interpreter, and their code for real chips."""

import importlib.metadata
import pickle
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from test_mlp import (
    CASES,
    ODD_NETWORK,
    chain,
    check,
    check_clamped_exp,
    check_extremes,
    check_groups,
    radiance_network,
    random_cases,
)

from rayloom.compute import cache, cuda, graphs
from rayloom.compute.arguments import flatten
from rayloom.compute.mlp import choice, tensor_cores, tensor_cores_source
from rayloom.compute.mlp.groups import Grouping
from rayloom.compute.mlp.tensor_cores import TensorCoreEvaluator
from rayloom.compute.mlp.tensor_cores_source import backward_source, forward_source, streams
from rayloom.compute.mlp.torch_products import TorchProductEvaluator

interpreter = pytest.importorskip("triton.runtime.interpreter")
compiler = pytest.importorskip("rayloom.compute.mlp.tensor_cores_compiler")

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")  # NumPy's, just before a value saturates

interpreted = pytest.mark.skipif(
    cache.version("triton").startswith("3.6") and np.lib.NumpyVersion(np.__version__) >= "2.4.0",
    reason="Triton 3.6 cannot interpret loops under NumPy 2.4",
)

SHARED_LIMITS = {86: 99 * 1024, 90: 227 * 1024}


def leaves(arguments):
    if isinstance(arguments, tuple):
        return [leaf for argument in arguments for leaf in leaves(argument)]
    return [] if arguments is None else [arguments]


def launch_of(call, load):
    """What `call` submits, when `load` stands in for compiling and loading on a GPU of two multiprocessors."""
    launches = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensor_cores, "_load", load)
        patch.setattr(cuda, "multiprocessors", lambda device: 2)
        patch.setattr(graphs, "submit", launches.append)
        call()
    (launch,) = launches
    return launch


class Interpreted(TensorCoreEvaluator):
    tile = tensor_cores.PLANS[0].tile

    def _launch(self, *arguments):
        def load(write, network, signature, device):
            source = write(network, signature, self.tile)
            return tensor_cores.Built(None, self.tile, 1, len(source.parameters)), compiler.function(source)

        launch = launch_of(lambda: TensorCoreEvaluator._launch(self, *arguments), load)
        interpreter.InterpretedFunction(launch.code)[(launch.parts,)](*leaves(launch.arguments))


@interpreted
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("plan", tensor_cores.PLANS)
def test_kernels_match_reference(plan, name, monkeypatch):
    monkeypatch.setattr(Interpreted, "tile", plan.tile)
    check(Interpreted, CASES[name], torch.float16)


@interpreted
def test_networks_that_stream_their_weights(monkeypatch):
    monkeypatch.setattr(tensor_cores_source, "_MOST_RESIDENT_WEIGHTS", 0)
    for case in CASES.values():
        check(Interpreted, case, torch.float16)
    check_groups(Interpreted, torch.float16, longest=100)


@interpreted
@pytest.mark.parametrize("over", [0, (9, 9), (0, 1), (3, 300)])
def test_spans_of_any_length(over):
    check(Interpreted, CASES["radiance"]._replace(over=over), torch.float16)


@interpreted
@settings(max_examples=20)
@given(random_cases())
def test_random_networks(case):
    check(Interpreted, case, torch.float16)


@interpreted
@pytest.mark.parametrize("longest", [None, 100])
def test_grouped_networks(longest):
    check_groups(Interpreted, torch.float16, longest=longest)


@interpreted
def test_large_values_saturate():
    check_extremes(Interpreted)


@interpreted
def test_exp_is_clamped_but_keeps_its_slope():
    check_clamped_exp(Interpreted)


def compiled_launch(network, write, architecture, *, training=True, grouped=False):
    """A pass's code and its launch: as a training step calls it, or on a count of rows with every float32 gradient."""
    evaluator = TensorCoreEvaluator(network, torch.zeros(network.size))
    inputs = [torch.zeros(8, width, dtype=torch.float16 if training else torch.float32) for width in network.inputs]
    outputs = [torch.zeros(8, output.width) for output in network.outputs]
    d_inputs = [None if training and at else x.float() for at, x in enumerate(inputs)]
    over, rows = (torch.zeros(2, dtype=torch.int32), torch.zeros(8, dtype=torch.int32)) if training else (8, None)
    over = Grouping(1, 8, torch.device("cpu")).groups if grouped else over

    def load(write, network, signature, device):
        plan, code = tensor_cores.best_plan(write, network, signature, architecture)
        return tensor_cores.Built(None, plan.tile, 1, code.word_count), code

    calls = {
        forward_source: lambda: evaluator.forward(over, inputs, outputs),
        backward_source: lambda: evaluator.backward(over, rows, inputs, outputs, d_inputs, torch.zeros(network.size)),
    }
    launch = launch_of(calls[write], load)
    return launch.code, launch


def assert_launchable(code, launch, architecture):
    assert ("wgmma.mma_async" in code.ptx and architecture == 90) or "mma.sync" in code.ptx
    assert ".f64" not in code.ptx
    assert code.shared_bytes <= SHARED_LIMITS[architecture]
    assert re.search(rf"\.reqntid {code.threads}\b", code.ptx)
    kinds = re.findall(r"\.param \.(\w+)( \.ptr)?[^,\n]* entry_param_\d+", code.ptx)
    ours = [("u64", " .ptr" if isinstance(leaf, torch.Tensor) else "") for leaf in leaves(launch.arguments)]
    assert kinds == ours + [("u64", " .ptr")] * (len(launch.words) - len(ours))
    for scratch in range(len(ours), len(kinds)):
        assert launch.words[scratch] == 0
        assert f"[entry_param_{scratch}]" not in code.ptx


@pytest.mark.parametrize("architecture", SHARED_LIMITS)
@pytest.mark.parametrize("write", [forward_source, backward_source])
@pytest.mark.parametrize("colour_layers", [1, 2])
def test_radiance_networks_compile_to_fast_code(colour_layers, write, architecture):
    network = radiance_network(colour_layers)
    assert tensor_cores.fits(network, architecture)
    code, launch = compiled_launch(network, write, architecture)
    assert_launchable(code, launch, architecture)
    assert code.spilled_bytes <= (64 if write is backward_source and colour_layers == 2 else 0)
    assert not re.search(r"ld\.global\.[bu]16", code.ptx)  # halves are loaded as vectors
    if architecture == 90:
        assert "wgmma.mma_async" in code.ptx
        assert write is forward_source or "add.v4.f32" in code.ptx


@pytest.mark.parametrize(
    ("write", "architecture"), [(forward_source, 90), (backward_source, 90), (backward_source, 86)]
)
def test_tiny_grouped_networks_compile_to_fast_code(write, architecture):
    code, launch = compiled_launch(radiance_network(1, width=32), write, architecture, grouped=True)
    assert_launchable(code, launch, architecture)
    assert code.spilled_bytes <= 64


def largest_resident(width, architecture):
    networks = (chain(depth, width) for depth in range(15, 0, -1))
    return next(each for each in networks if tensor_cores.fits(each, architecture) and not streams(each))


def test_a_larger_network_streams_its_weights_in_large_tiles():
    network = chain(4, 128)
    assert streams(network) and tensor_cores.fits(network, 90)
    code, launch = compiled_launch(network, backward_source, 90)
    assert_launchable(code, launch, 90)
    assert "wgmma.mma_async" in code.ptx and code.spilled_bytes < 512


@pytest.mark.parametrize(
    ("network", "architecture"),
    [(ODD_NETWORK, 86), (ODD_NETWORK, 90), (largest_resident(64, 86), 86), (largest_resident(128, 90), 90)],
)
@pytest.mark.slow
def test_networks_that_fit_can_launch(network, architecture):
    assert_launchable(*compiled_launch(network, backward_source, architecture, training=False), architecture)


def test_a_warm_start_does_not_import_triton(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYLOOM_CACHE", str(tmp_path))
    tensors = ((0, 8), None, (torch.zeros(8, 32), None), (torch.zeros(8), None), torch.zeros(8, 8).half())
    arguments = (forward_source, radiance_network(1), flatten(tensors, [], set()), 90)
    cold = tensor_cores.built(*arguments)
    assert cold.binary.cubin.startswith(b"\x7fELF")
    script = """
import pickle, sys
sys.modules["triton"] = None
from rayloom.compute.mlp import choice, tensor_cores
pickle.dump(tensor_cores.built(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
"""
    warm = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(arguments), capture_output=True, check=True
    )
    assert pickle.loads(warm.stdout) == cold


@pytest.mark.parametrize(
    ("architecture", "triton_version", "width", "expected"),
    [
        (90, "3.6.0", 64, TensorCoreEvaluator),
        (86, "3.10.0+git1234", 64, TensorCoreEvaluator),
        (90, "3.6.0", 128, TensorCoreEvaluator),
        (86, "3.6.0", 128, TorchProductEvaluator),
        (90, "3.6.0", 256, TorchProductEvaluator),
        (75, "3.6.0", 64, TorchProductEvaluator),
        (90, "3.5.1", 64, TorchProductEvaluator),
        (90, None, 64, TorchProductEvaluator),
    ],
)
def test_choice_for_a_gpu(architecture, triton_version, width, expected, monkeypatch):
    def version(package):
        if triton_version is None:
            raise importlib.metadata.PackageNotFoundError(package)
        return triton_version

    monkeypatch.setattr(choice, "cache", SimpleNamespace(version=version))
    monkeypatch.setattr(cuda, "architecture", lambda device: architecture)
    network = radiance_network(2, width)
    assert type(choice.evaluator(network, torch.empty(network.size, device="meta"))) is expected


def test_tensors_on_another_device_are_refused():
    network = radiance_network(1)
    evaluator = TensorCoreEvaluator(network, torch.empty(network.size, device="meta"))
    with pytest.raises(ValueError, match="one device"):
        evaluator.forward(8, [torch.zeros(8, 32), None], [torch.zeros(8), None])
