import pytest
import torch
from plain_fields import CPU, Probe
from references import sines

import rayloom
from rayloom.fields.network_grid import NetworkGrid, owned_cells
from rayloom.fields.networks import NetworkSettings
from rayloom.fields.sine_field import sine_design
from rayloom.geometry.space import Space
from rayloom.scene.protocols import Shading
from rayloom.training.photos import Photos

DESIGN, SIDE = sine_design(NetworkSettings(layers=2, width=32, frequencies=3, direction_frequencies=2)), 4


def grid_on(device):
    owned = torch.rand(SIDE, SIDE, SIDE) < 0.7
    weights = torch.cat([DESIGN.initial_weights(None) for _ in range(owned.sum())])
    return NetworkGrid(DESIGN, Space(), owned, weights, device)


def networks_at(field, positions):
    cells = ((positions + 1) * SIDE / 2).long()
    numbers = torch.full((SIDE,) * 3, -1).masked_scatter(field.owned.cpu(), torch.arange(field.count))
    return numbers[tuple(cells.T)], (positions + 1) * SIDE - 2 * cells - 1


def test_grouped_evaluation_and_its_gradient_equal_a_loop_over_the_networks(device):
    field, positions = grid_on(device), 2 * torch.rand(2000, 3) - 1
    probe, (networks, within) = Probe(field, positions.to(device)), networks_at(field, positions)
    weights, directions, one = field.weights.cpu().clone().requires_grad_(), probe.directions.cpu(), torch.ones(2000, 1)
    inputs = torch.cat([within, one], 1), sines(within, 3), torch.cat([directions, one, sines(directions, 2)], 1)
    density, colour = torch.zeros(2000), torch.zeros(2000, 3)
    for number, own in enumerate(weights.view(field.count, -1)):
        rows = networks == number
        found, colour[rows] = DESIGN.network().evaluate(own, *(each[rows] for each in inputs))
        density[rows] = found[:, 0]
    assert (probe.shading.density.cpu() - density).abs().max() < 0.01 and (networks < 0).any()
    assert (probe.shading.colour.cpu() - colour)[networks >= 0].abs().max() < 0.003
    slopes = Shading(torch.randn(2000), torch.randn(2000, 3) * (networks >= 0)[:, None])
    (density @ slopes.density + (colour * slopes.colour).sum()).backward()
    (found,) = probe.gradients(Shading._make(each.to(device) for each in slopes))
    assert (found.cpu() - weights.grad).norm() < 0.03 * weights.grad.norm()


def test_changing_one_network_changes_only_its_cell(device):
    field, positions = grid_on(device), 2 * torch.rand(4000, 3) - 1
    before = field.density(positions.to(device))
    field.weights.view(field.count, -1)[5] *= 1.5
    field.after_update()
    assert torch.equal((field.density(positions.to(device)) != before).cpu(), networks_at(field, positions)[0] == 5)


def test_only_occupied_cells_and_the_sky_get_networks():
    occupied = torch.zeros(1, 16, 16, 16, dtype=torch.bool, device=CPU)
    occupied[0, 4:8, 8, 15] = True
    assert owned_cells(occupied, Space(), 4).nonzero().tolist() == [[1, 2, 3]]
    assert owned_cells(occupied, Space(sky=True), 8).sum() == 8**3 - 6**3 + 1


def test_distilling_copies_the_teacher_without_reading_a_photograph(trained, still_life, monkeypatch):
    load = Photos.__init__

    def load_noise(photos, *arguments):
        load(photos, *arguments)
        photos.pixels.random_()

    def error_after(steps):
        options = {"teacher": trained, "steps": steps, "settings": {"distilling": 0.999}}
        scene, camera = rayloom.train(still_life, method="kilonerf", device="cpu", **options), still_life.cameras[0]
        return float((scene.render(camera).rgb - trained.render(camera).rgb).square().mean())

    monkeypatch.setattr(Photos, "__init__", load_noise)
    assert error_after(300) < 0.004 < 0.1 * error_after(1)


def test_fine_tuning_takes_it_beyond_a_weak_teacher(still_life):
    teacher = rayloom.train(still_life, steps=150)
    pupil = rayloom.train(still_life, method="kilonerf", teacher=teacher, steps=500)
    assert rayloom.evaluate(pupil, still_life).psnr > rayloom.evaluate(teacher, still_life).psnr + 1


def test_too_many_weights_are_refused(trained, still_life):
    with pytest.raises(rayloom.RayloomError, match="weights are too many"):
        rayloom.train(still_life, method="kilonerf", teacher=trained, settings={"cells": 64, "width": 512})
