"""The GPU path: compiled and rehearsed everywhere, and run where there is a GPU."""

import importlib
import pkgutil
import re
import signal

import numpy as np
import pytest
import torch
from PIL import Image
from pretend_gpu import GPU, pretend_gpu

import rayloom
from rayloom import nn
from rayloom.api.models import FORMS, METHODS, find_method
from rayloom.compute import cuda
from rayloom.compute.kernels import Kernel
from rayloom.compute.mlp.tensor_cores import TensorCoreEvaluator
from rayloom.compute.mlp.torch_products import TorchProductEvaluator
from rayloom.geometry.rays import pixels_of
from rayloom.methods import ngp
from rayloom.synthetic.scenes import photograph
from rayloom.synthetic.signals import cloud, land_map
from rayloom.volume.voxel_view import VoxelView

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
SMALL = {"batch": 2**14, "log2_entries": 15, "grid": 64}
COARSE = {"resolution": 64}


def all_kernels():
    names = [module.name for module in pkgutil.walk_packages(rayloom.__path__, "rayloom.")]
    modules = [importlib.import_module(name) for name in names if not name.endswith(("__main__", "_compiler"))]
    return {value for module in modules for value in vars(module).values() if isinstance(value, Kernel)}


def use_building_blocks(device):
    origins = torch.rand(10, 3, device=device, requires_grad=True)
    grid, encoding, mlp = nn.OccupancyGrid().to(device), nn.HashEncoding().to(device), nn.FusedMLP(48, 4).to(device)
    grid.update(lambda points: points[:, 0].exp())
    samples = nn.march(origins, origins, grid, step=0.1, jitter=True)
    values = mlp(torch.cat([encoding(samples.position), nn.spherical_harmonics(samples.position)], 1))
    return nn.composite(values[:, 0].exp(), values[:, 1:], samples)


def rehearse_baking(scene, outdoors, still_life, folder):
    for form, teacher, capture in (
        ("snerg", outdoors, None),
        ("snerg", scene, still_life),
        ("plenoctree", scene, None),
    ):
        baked = rayloom.bake(
            teacher, form, capture=capture, steps=21, settings=COARSE, output=folder / "baked", force=True
        )
        baked = rayloom.load(folder / "baked")
        box = rayloom.Box(baked.space.centre, [baked.space.radius] * 3)
        for each in (baked, teacher):
            assert each.render(each.history.cameras[0], normals=True, crop=box).rgb.device == GPU
        rayloom.export(baked, folder / ("a.html" if form == "snerg" else "a.npz"), force=True)
    rayloom.bake(baked, "nerftree", steps=1, settings=COARSE).render(baked.history.cameras[0])


def rehearse_methods(teacher, still_life, juggler, folder):
    """Pruning needs 200 steps."""
    (folder / "points.xyz").write_text("0 0 0\n0 0 0.2\n")
    for method, capture, options in (
        ("derf", still_life, {}),
        ("kilonerf", still_life, {"teacher": teacher, "settings": {"batch": 2**11, "cells": 6, "grid": 32}}),
        ("mipnerf", still_life, {}),
        ("efficientnerf", still_life, {"steps": 50}),
        ("plenoxels", still_life, {"steps": 250}),
        ("nsvf", juggler, {"surface": folder / "points.xyz"}),
    ):
        options = {"steps": 10, "settings": {"batch": 2**11}, "output": folder / method} | options
        rayloom.train(capture.downscaled(2), method=method, **options)
        scene = rayloom.load(folder / method).at(0.5)
        box = rayloom.Box(scene.space.centre, [scene.space.radius] * 3)
        rayloom.Edit(scene).copy(box, shift=(0, 0, 1)).scene().save(folder / "edited")
        for each in (scene, rayloom.load(folder / "edited"), VoxelView(scene)):
            assert each.render(capture.cameras[0].downscaled(8), normals=True).rgb.device == GPU


def rehearse_fast_methods(teacher, still_life, forward_facing, folder):
    for method, capture, settings in (
        ("donerf", still_life, {"oracle_rays": 64}),
        ("lfn", still_life, {"batch": 64}),
        ("autoint", forward_facing, {}),
        ("fastnerf", still_life, {}),
        ("nex", forward_facing, {}),
    ):
        options = {"steps": 10, "settings": {"batch": 2**11} | settings, "output": folder / method}
        options["teacher"] = teacher if find_method(method).teacher_share else None
        scenes = [rayloom.train(capture.downscaled(4), method=method, **options)]
        if method in FORMS:
            tuning = {"steps": 1, "settings": COARSE} if method == "fastnerf" else {}
            rayloom.bake(scenes[0], method, output=folder / method, force=True, **tuning)
        for each in (*scenes, rayloom.load(folder / method)):
            assert each.render(capture.cameras[0].downscaled(8), normals=True).rgb.device == GPU


def rehearse_priors_and_video(chairs, octopus, folder):
    for method in ("lfn", "pixelnerf"):
        rayloom.train(chairs, method=method, steps=6, settings={"batch": 2**11, "members": 2}, output=folder / method)
        prior, steps = rayloom.load(folder / method), 3 if method == "lfn" else None
        scene = rayloom.reconstruct(prior, chairs.source / "test/00000", inputs=(0, 1), steps=steps)
        assert scene.render(chairs.cameras[0].downscaled(2), normals=True).rgb.device == GPU
    rayloom.train(octopus, method="mvp", steps=3, settings={"batch": 256, "primitives": 32}, output=folder / "mvp")
    assert rayloom.load(folder / "mvp").blend(0, 1).render(octopus.cameras[1], normals=True).rgb.device == GPU


def signal_files(folder):
    Image.fromarray(land_map(96, 64)).save(folder / "a.png")
    np.save(folder / "a.npy", cloud(16))
    (folder / "a.off").write_text("OFF\n4 4 0\n1 1 1\n1 -1 -1\n-1 1 -1\n-1 -1 1\n3 0 1 2\n3 0 3 1\n3 0 2 3\n3 1 3 2\n")
    return folder / "a.png", folder / "a.off", folder / "a.npy"


def rehearse_fitting(folder):
    image, mesh, volume = signal_files(folder)
    for path, method, settings in (
        (image, "hash", {}),
        (image, "frequency", {"layers": 1}),
        (mesh, "nglod", {"queries": 2000, "levels": 3}),
        (volume, "acorn", {"blocks": 64, "grid": 3}),
    ):
        options = {"steps": 40, "settings": {"batch": 2**10} | settings, "output": folder / "fitted", "force": True}
        rayloom.fit(path, method=method, **options)
        scene = rayloom.load(folder / "fitted", detail=2.5 if method == "nglod" else None)
        assert scene.render(scene.history.cameras[0].downscaled(16), normals=True).rgb.device == GPU
        if path != volume:
            options = {"resolution": 32} if path == mesh else {}
            rayloom.export(scene, folder / ("b.ply" if path == mesh else "b.exr"), force=True, **options)


@pytest.fixture(scope="module")
def rehearsal(still_life, landscape, forward_facing, juggler, chairs, octopus, tmp_path_factory):
    """Trains, stops, resumes and renders on a pretended GPU."""
    output = tmp_path_factory.mktemp("gpu") / "a.rayloom"

    def stop_halfway(status):
        if status.task == "training" and status.done > 0.5:
            signal.raise_signal(signal.SIGINT)

    with pretend_gpu() as captured:
        with pytest.raises(rayloom.Interrupted):
            rayloom.train(still_life, steps=600, settings=SMALL, output=output, progress=stop_halfway)
        graphs_in_training = len(captured)
        scene = rayloom.train(still_life, output=output, resume=True)
        assert scene.device == GPU and use_building_blocks(GPU).colour.device == GPU
        scores = rayloom.evaluate(rayloom.load(output), still_life)
        outdoors = rayloom.train(landscape, steps=100, settings=SMALL)
        for each, background in ((scene, "transparent"), (outdoors, "white")):
            options = {"channels": ("rgb", "depth", "normal"), "background": background, "force": True}
            rayloom.render(each, rayloom.orbit(each, 1), output.with_name("frames"), **options)
        rehearse_baking(scene, outdoors, still_life, output.parent)
        rehearse_methods(scene, still_life, juggler, output.parent)
        rehearse_fast_methods(scene, still_life, forward_facing, output.parent)
        rehearse_priors_and_video(chairs, octopus, tmp_path_factory.mktemp("priors"))
        rehearse_fitting(output.parent)
        rayloom.export(scene, output.with_name("a.glb"), resolution=32, texture=True, texture_size=256)
    return output, scores, graphs_in_training


def test_the_host_code_keeps_every_tensor_on_the_gpu(rehearsal, still_life):
    output, scores, graphs_in_training = rehearsal
    assert scores.psnr > 24 and graphs_in_training == 1
    assert rayloom.evaluate(rayloom.load(output, device="cpu"), still_life).psnr == pytest.approx(scores.psnr, abs=0.05)


@pytest.mark.slow
def test_training_also_runs_without_a_graph_as_on_sm_75(still_life, monkeypatch):
    monkeypatch.setattr(ngp, "evaluator", TorchProductEvaluator)
    scene = rayloom.train(still_life, steps=300, device="cpu")
    assert not scene.field.recordable and rayloom.evaluate(scene, still_life).psnr > 23


def test_the_rehearsal_notices_mixed_devices():
    with pretend_gpu(), pytest.raises(RuntimeError, match="two devices"):
        torch.zeros(3, device=GPU).exp() + torch.zeros(3)


@pytest.mark.parametrize("chips", [(75, 86), pytest.param((90,), marks=pytest.mark.slow)], ids=str)
def test_every_kernel_compiles_in_single_precision(rehearsal, still_life, chips):
    """The first two are given the same instructions."""
    pytest.importorskip(cuda.MODULE)
    photograph("wire", still_life.cameras[0])
    pixels_of(still_life.cameras[0].panoramic(), np.ones((1, 3)))
    use_building_blocks("cpu").colour.sum().backward()
    network = nn.FusedMLP(3, 3).network
    TensorCoreEvaluator(network, network.initial_weights()).load()
    for kernel in all_kernels():
        assert kernel.word_counts, f"{kernel.name} was never launched"
        # Only the CPU adds gradients in half precision.
        signatures = [
            s for s in kernel.word_counts if kernel.name != "scatter" or s.fields[1].fields[-1].dtype == "float32"
        ]
        for signature in signatures[:1] if 90 in chips else signatures[-1:]:
            ptx = kernel.ptx(signature, chips[0])
            assert ".f64" not in ptx and not re.search(r"\bcall(\.uni)?\s", ptx), kernel.name
            assert len(re.findall(r"\.param \.[ub]64", ptx)) == kernel.word_counts[signature], kernel.name
            assert all(cuda.assemble(ptx, chip).startswith(b"\x7fELF") for chip in chips)


@needs_gpu
def test_a_model_from_the_cpu_renders_alike_on_the_gpu(model, trained, still_life):
    camera = still_life.held_out[0].camera
    on_gpu, on_cpu = rayloom.load(model, device="cuda").render(camera), trained.render(camera)
    assert (on_gpu.rgb.cpu() - on_cpu.rgb).abs().mean() < 1e-3
    assert (on_gpu.depth.cpu() - on_cpu.depth).abs().nanmedian() < 1e-3


@needs_gpu
def test_both_devices_train_alike_and_the_gpus_model_opens_on_the_cpu(trained, still_life, tmp_path):
    options = {"steps": trained.history.steps, "settings": trained.history.settings}
    on_gpu = rayloom.evaluate(
        rayloom.train(still_life, device="cuda", output=tmp_path / "a", **options), still_life
    ).psnr
    assert on_gpu == pytest.approx(rayloom.evaluate(trained, still_life).psnr, abs=0.4)
    assert on_gpu == pytest.approx(
        rayloom.evaluate(rayloom.load(tmp_path / "a", device="cpu"), still_life).psnr, abs=0.05
    )


@needs_gpu
@pytest.mark.parametrize("method", METHODS)
def test_each_methods_model_from_the_gpu_renders_alike_on_the_cpu(method, request, tmp_path):
    name = {"nex": "forward_facing", "pixelnerf": "chairs", "mvp": "octopus"}.get(method, "still_life")
    capture = request.getfixturevalue(name)
    scene = rayloom.train(capture, method=method, steps=150, device="cuda", output=tmp_path / "a")
    camera = capture.held_out[1].camera.downscaled(2)
    on_gpu, on_cpu = scene.render(camera).rgb.cpu(), rayloom.load(tmp_path / "a", device="cpu").render(camera).rgb
    assert (on_gpu - on_cpu).abs().mean() < 3e-3 and on_gpu.std() > 0.05


@needs_gpu
@pytest.mark.parametrize("method", ["hash", "frequency", "nglod", "acorn"])
def test_both_devices_fit_alike_and_the_gpus_model_opens_on_the_cpu(method, tmp_path):
    for path in signal_files(tmp_path)[method == "nglod" :]:
        on_cpu = rayloom.fit(path, method=method, steps=500, device="cpu")
        options = {"settings": on_cpu.history.settings, "output": tmp_path / "a", "force": True}
        on_gpu, camera = (
            rayloom.fit(path, method=method, steps=500, device="cuda", **options),
            on_cpu.history.cameras[0],
        )
        assert on_gpu.score == pytest.approx(on_cpu.score, rel=0.08)
        opened = rayloom.load(tmp_path / "a", device="cpu")
        assert (opened.render(camera).rgb - on_gpu.render(camera).rgb.cpu()).abs().mean() < 3e-3
