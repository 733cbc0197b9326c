import dataclasses

import pytest
import torch
from plain_fields import CPU, rays_along_x, samples_of, traced
from references import nearest_photograph_psnr

import rayloom
from rayloom.compute.products import batched_product
from rayloom.fields import sections
from rayloom.fields.integral_networks import IntegralShape, Lines, integral, integrand
from rayloom.fields.section_sampler import SectionSampler, section_network
from rayloom.fields.sections import SectionMedium
from rayloom.geometry.space import Space
from rayloom.scene.protocols import Shading
from rayloom.volume.tracer_gradient import SampleGradients

SHAPE = IntegralShape(layers=3, width=16, frequencies=3, direction_frequencies=2)
each_space = pytest.mark.parametrize("space", [Space(), Space(boxes=3, sky=True)], ids=["object", "nested"])


def random_weights():
    return SHAPE.initial_weights(torch.manual_seed(0))


def random_lines(count, space):
    origins, directions = torch.randn(2, count, 3, dtype=torch.float64)
    return Lines.of(origins, torch.nn.functional.normalize(directions), space.bounded)


@each_space
def test_the_grad_network_is_the_derivative_of_the_integral_network(space):
    weights, lines, s = random_weights().double(), random_lines(50, space), torch.rand(50, 1, dtype=torch.float64)
    wanted = torch.autograd.functional.jvp(lambda s: integral(SHAPE, weights, lines, s), s, torch.ones_like(s))[1]
    torch.testing.assert_close(integrand(SHAPE, weights, lines, s), wanted)
    assert wanted.std() > 0.01


@each_space
def test_a_difference_equals_fine_quadrature_even_with_random_weights(space):
    weights, lines = random_weights().double(), random_lines(1, space).chosen(torch.zeros(4001, dtype=torch.long))
    s = torch.linspace(-0.9, 1.3, 4001, dtype=torch.float64)[:, None]
    values = integral(SHAPE, weights, lines, s)
    summed = torch.trapezoid(integrand(SHAPE, weights, lines, s), s, dim=0)
    torch.testing.assert_close(values[-1] - values[0], summed, atol=1e-5, rtol=0)


def test_the_fast_product_is_the_plain_one():
    values, matrices = torch.randn(2, 1024, 50), torch.randn(2, 50, 64)
    torch.testing.assert_close(batched_product(values, matrices), values @ matrices, atol=1e-4, rtol=0)


def test_a_point_is_the_same_from_every_line_through_it():
    lines, distance = random_lines(20, Space(boxes=2)), 5 * torch.rand(20, 1, dtype=torch.float64)
    points = lines.nearest + (distance - lines.to_nearest) * lines.direction
    contracted = points / (points.square().sum(1, keepdim=True) + 4).sqrt()
    torch.testing.assert_close(lines.points(lines.parameter(distance))[0], contracted)
    torch.testing.assert_close(lines.distance(lines.parameter(distance)), distance)


def sampler_in(space, count=8):
    medium = SectionMedium(SHAPE, 64, space, 1.5 * random_weights(), CPU)
    return SectionSampler(medium, count, 2 * section_network(count).initial_weights(), space, CPU)


@pytest.mark.parametrize("count", [1, 8])
def test_rendering_takes_one_more_call_than_there_are_sections_and_none_of_the_grad_network(count, monkeypatch):
    calls = []
    monkeypatch.setattr(sections, "integral", lambda *given: calls.append(len(given[3])) or integral(*given))
    monkeypatch.delattr(sections, "integrand")
    samples = samples_of(traced(sampler_in(Space(), count), rays_along_x(30)))
    assert sum(calls) == 30 * (count + 1)
    steps, middles = samples.step.view(30, count), samples.distance.view(30, count)
    torch.testing.assert_close(middles + steps / 2, 2 + steps.cumsum(1))
    assert steps.sum(1).tolist() == pytest.approx([2] * 30) and (count == 1 or steps.std(0).min() > 1e-3)


@each_space
@pytest.mark.parametrize("learned", ["integrals", "sections"])
def test_gradients_through_the_grad_network_match_finite_differences_of_the_integrals(learned, space):
    sampler, rays = sampler_in(space), rays_along_x(20)
    tracer = traced(sampler, rays, training=True)
    samples = samples_of(tracer)
    count, solid = len(samples.ray), samples.step < 1e20
    d_depth, d_colour = torch.randn(count) * solid, torch.randn(count, 3)

    places = samples.ray.argsort(stable=True).argsort()

    def loss():
        tracer.trace()  # which may place the rays in another order
        rows = tracer.batch.samples.ray[:count].argsort(stable=True)[places]
        density, colour = (each[rows].double() for each in tracer.batch.shading)
        return float(((density * samples.step)[solid] * d_depth[solid]).sum() + (colour * d_colour).sum())

    rows, slopes = torch.arange(count, dtype=torch.int32), Shading(d_depth * samples.step, d_colour)
    tracer.shader.backward(SampleGradients(rows.new_tensor([0, count]), rows, slopes))
    weights, found = sampler.field.parameters[0][:2]
    if learned == "sections":
        weights, found = sampler.weights, sampler.gradient(tracer, rows, tracer.shader.d_edges)
    move = 2e-3 * found / found.norm()
    weights += move
    higher = loss()
    weights -= 2 * move
    assert (higher - loss()) / 2 == pytest.approx(float(found @ move), rel=0.05)


@pytest.mark.parametrize("name", ["still_life", pytest.param("landscape", marks=pytest.mark.slow)])
def test_it_learns_a_scene_and_its_sections(name, request, device):
    capture = request.getfixturevalue(name).downscaled(2)
    capture = dataclasses.replace(capture, views=(*capture.training[::2], *capture.held_out))
    scene = rayloom.train(capture, method="autoint", steps=500 if name == "still_life" else 700, device=device)
    assert rayloom.evaluate(scene, capture).psnr > nearest_photograph_psnr(capture) + 1
    assert scene.sampler.weights[-8 * 64 :].abs().max() > 0.01  # at zero, they are even
