import dataclasses

import numpy as np
import pytest
import torch
from plain_fields import CPU, Formula, rays_along_x, samples_of, traced

import rayloom
from rayloom.captures.layers import DepthMap
from rayloom.geometry.cameras import Camera
from rayloom.geometry.rays import CameraTable, Rays
from rayloom.geometry.space import Space
from rayloom.synthetic.scenes import photograph
from rayloom.training.oracle_trainer import DepthMaps, classify, draw_depths
from rayloom.training.photos import Layout
from rayloom.volume.oracle import Consultation, Oracle, OracleSampler, oracle_network

BINS, RADIUS, FAR = 32, 2.0, 4.0
NETWORK = oracle_network(2, 16, BINS)


def oracle(device=CPU):
    cell = torch.tensor([0, 0, 0, RADIUS, 0, FAR])
    return Oracle(NETWORK, NETWORK.initial_weights(torch.Generator().manual_seed(0)), cell, Space(), device)


def bin_of(depth):
    return BINS * torch.log1p(torch.as_tensor(depth)) / np.log1p(FAR)


@pytest.mark.parametrize("samples", [2, 16])
def test_a_ray_costs_one_oracle_call_and_so_many_shading_calls(samples, monkeypatch):
    field, asked, own = Formula(lambda positions: positions[:, 0] * 0 + 1e3), [], oracle()
    forward = own.network.forward
    monkeypatch.setattr(own.network, "forward", lambda span, *rest: asked.append(int(span[1])) or forward(span, *rest))
    OracleSampler(field, own, samples, Space(), CPU).trace(rays_along_x(100))
    assert (sum(asked), field.shaded) == (100, 100 * samples)


def test_one_line_gives_one_answer_wherever_on_it_the_camera_is(device):
    rays, answers = Rays(*(each.to(device) for each in rays_along_x(50)[:-1])), []
    for shift in (0, -5, 2.5):
        consultation = Consultation(oracle(device), rays._replace(origin=rays.origin + shift * rays.direction))
        consultation.ask(50)
        answers.append(consultation.logits)
    assert (torch.stack(answers) - answers[0]).abs().max() < 5e-3 < answers[0].std(0).mean()


def test_samples_follow_the_oracles_answer_within_the_rays_span(monkeypatch):
    own, chances = oracle(), torch.full((BINS,), 1e-9)
    chances[[2, 16, 24]] = torch.tensor([0.9, 0.6, 0.2])  # the first lies before the box
    monkeypatch.setattr(own.network, "forward", lambda span, inputs, outputs: outputs[0].copy_(chances.logit()))
    rays = rays_along_x(1)._replace(origin=torch.tensor([[-3.0, 0, 0]]))
    samples = samples_of(traced(OracleSampler(Formula(lambda x: x[:, 0] * 0), own, 8, Space(), CPU), rays))
    wanted = [*(16 + (np.arange(6) + 0.5) / 6), 24.25, 24.75]
    assert bin_of(samples.position[:, 0] + RADIUS).tolist() == pytest.approx(wanted, abs=0.01)


def test_a_crop_hides_samples_and_moves_none():
    sampler, rays = OracleSampler(Formula(lambda x: x[:, 0] * 0 + 3), oracle(), 8, Space(), CPU), rays_along_x(20)
    whole, near, far = (
        sampler.trace(rays._replace(span=torch.tensor([span] * 20))) for span in ([0.0, 9], [0.0, 3], [3.0, 9])
    )
    torch.testing.assert_close(near.transmittance * far.transmittance, whole.transmittance)
    assert whole.transmittance.max() < 0.9 * far.transmittance.min()


def test_targets_have_two_peaks_at_an_edge_in_depth_and_one_elsewhere():
    camera = Camera.looking_at((0, -RADIUS, 0), (0, 0, 0), width=12, height=5, focal=1000)
    distances, count = torch.where(torch.arange(12) < 6, 0.6, 3.0).repeat(5), 400
    maps = DepthMaps(CameraTable.of([camera], Space(), CPU), Layout.of([camera], CPU), 1, distances)
    rays, marks, slopes = Rays.empty(count, CPU), torch.empty(count, BINS), torch.zeros(count, BINS)
    draw_depths(count, 0, maps, oracle().bins, torch.zeros(1, dtype=torch.int32), rays, marks)
    classify(count, BINS, rays.condition, marks, slopes, torch.empty(count))
    targets, columns = 0.5 - slopes, (1000 * rays.direction[:, 0] + 6).long()
    near, far, kernel = int(bin_of(0.6)), int(bin_of(3.0)), torch.tensor([1, 2, 3, 2, 1]) / 3
    for column, heights in ((1, (1, 0)), (4, (1, 1 - 2 / 8**0.5)), (5, (1, 1 - 1 / 8**0.5)), (6, (1 - 1 / 8**0.5, 1))):
        wanted = torch.zeros(BINS)
        wanted[near - 2 : near + 3], wanted[far - 2 : far + 3] = heights[0] * kernel, heights[1] * kernel
        torch.testing.assert_close(targets[columns == column][0], wanted, atol=1e-4, rtol=0)


def test_four_oracle_samples_clearly_beat_four_even_ones(trained, still_life):
    """An untrained oracle gives every bin about the same chance."""

    def score(**settings):
        scene = rayloom.train(still_life, method="donerf", teacher=trained, steps=1500, settings=settings)
        return rayloom.evaluate(scene, still_life).psnr

    assert score(samples=4) > score(samples=4, oracle_rate=0) + 2


def test_a_captures_own_depth_needs_no_teacher(still_life, tmp_path):
    views, tasks = [], set()
    for index, view in enumerate(still_life.views):
        np.save(tmp_path / f"{index}.npy", np.nan_to_num(photograph("still-life", view.camera)[1]))
        views.append(dataclasses.replace(view, depth=DepthMap(path=tmp_path / f"{index}.npy", unit=1.0)))
    capture = dataclasses.replace(still_life, views=tuple(views))
    scene = rayloom.train(capture, method="donerf", steps=1200, progress=lambda status: tasks.add(status.task))
    camera = capture.held_out[0].camera
    assert (
        np.nanmedian(np.abs(scene.render(camera).depth.cpu().numpy() / photograph("still-life", camera)[1] - 1)) < 0.02
    )
    assert "teacher" not in tasks and rayloom.evaluate(scene, capture).psnr > 19
