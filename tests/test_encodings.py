import math

import pytest
import references
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rayloom.encodings.hash_grid import HashGrid
from rayloom.nn import HashEncoding, spherical_harmonics


def random_encoding(dimensions=3, **options):
    encoding = HashEncoding(dimensions, **{"levels": 4, "log2_entries": 10, "coarsest": 4, "finest": 40} | options)
    torch.nn.init.normal_(encoding.table)
    return encoding


def assert_matches_reference(encoding, positions):
    positions.requires_grad_()
    d_features = torch.randn(len(positions), encoding.width, device=positions.device)
    results = [
        (features, *torch.autograd.grad(features, (encoding.table, positions), d_features))
        for features in (encoding(positions), references.hash_encode(encoding.grid, encoding.table, positions))
    ]
    torch.testing.assert_close(*results, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize(("dimensions", "features"), [(3, 4), (3, 2), (2, 1), (2, 3)])
def test_values_and_gradients_match_the_reference(device, dimensions, features):
    positions = torch.rand(500, dimensions, device=device) * 1.2 - 0.1
    assert_matches_reference(random_encoding(dimensions, features=features).to(device), positions)


@settings(max_examples=15)
@given(st.integers(3, 14), st.integers(2, 20), st.integers(20, 300), st.integers(0, 50))
def test_any_layout_matches_the_reference(log2_entries, coarsest, finest, count):
    torch.manual_seed(count)
    encoding = random_encoding(log2_entries=log2_entries, coarsest=coarsest, finest=finest)
    assert_matches_reference(encoding, torch.rand(count, 3))


def test_gradients_match_finite_differences(device):
    encoding, positions = random_encoding().to(device), torch.rand(3, 3, device=device, requires_grad=True)
    mixture = torch.randn(3, encoding.width, device=device)

    def loss(table, positions):
        return (torch.func.functional_call(encoding, {"table": table}, positions) * mixture).sum()

    d_table, d_positions = torch.autograd.grad(loss(encoding.table, positions), (encoding.table, positions))
    along = torch.randn_like(d_table)
    slope = references.slope_along(lambda table: loss(table, positions), encoding.table, along, 0.1)
    assert slope == pytest.approx((d_table * along).sum().item(), rel=1e-3)
    along = torch.randn_like(positions)
    slope = references.slope_along(lambda moved: loss(encoding.table, moved), positions, along, 5e-5)
    assert slope == pytest.approx((d_positions * along).sum().item(), rel=2e-2)


@pytest.mark.parametrize(("vertex", "row"), [((1, 1, 1), 339493), ((100, 200, 300), 110768)])
def test_the_hash_is_the_papers(vertex, row):
    encoding = HashEncoding(levels=1, features=1, log2_entries=19, coarsest=513, finest=513)
    encoding((torch.tensor(vertex) - 0.5) / 512).backward()
    assert encoding.table.grad[row].item() == 1


def test_the_papers_layout_has_its_dense_levels_and_size():
    grid = HashGrid(3, levels=16, features=2, log2_entries=19, coarsest=16, finest=2048)
    assert grid.sides[: grid.dense] == [16, 23, 31, 43, 59]
    assert math.prod(grid.shape) == 12_196_240


def test_a_point_touches_at_most_eight_rows_a_level():
    encoding = random_encoding()
    encoding(torch.tensor([0.31, 0.52, 0.77])).sum().backward()
    assert 8 * 3 < encoding.table.grad.any(1).sum() <= 8 * 4


def test_the_encoding_is_continuous_across_cell_faces():
    line = torch.linspace(0, 1, 100001)[:, None] * torch.tensor([1, 0.9, 0.7])
    features = random_encoding()(line)
    assert features.diff(dim=0).abs().max() < 0.01 < features.std()


def test_positions_that_are_not_finite_stay_inside_the_table(device):
    positions = torch.tensor([[torch.nan, 0.5, 0.5], [torch.inf, -torch.inf, 1e30]], device=device)
    assert random_encoding().to(device)(positions).isfinite().all()


def test_wrong_shapes_and_sizes_are_refused():
    with pytest.raises(ValueError, match="shape"):
        random_encoding()(torch.rand(5, 2))
    with pytest.raises(ValueError, match="dimensions"):
        HashEncoding(4)


def test_harmonics_are_orthonormal_and_signed_as_in_svox(device):
    index = torch.arange(20000, dtype=torch.float64) + 0.5
    z, turn = 1 - index / 10000, index * math.pi * (3 - math.sqrt(5))
    directions = torch.stack([(1 - z * z).sqrt() * turn.cos(), (1 - z * z).sqrt() * turn.sin(), z], 1).float()
    values = spherical_harmonics(directions.to(device)).cpu()
    torch.testing.assert_close(4 * math.pi * values.T @ values / 20000, torch.eye(16), atol=1e-3, rtol=0)
    signs = spherical_harmonics(torch.tensor([0.4, 0.2, 0.8**0.5])).sign()
    assert signs.tolist() == [1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1]


def test_the_harmonics_gradient_matches_finite_differences(device):
    directions, along = torch.randn(2, 5, 3, device=device)
    mixture = torch.randn(5, 16, device=device)

    def loss(directions):
        return (spherical_harmonics(directions) * mixture).sum()

    (gradient,) = torch.autograd.grad(loss(directions.requires_grad_()), directions)
    assert references.slope_along(loss, directions, along, 3e-3) == pytest.approx(
        (gradient * along).sum().item(), rel=1e-2
    )
