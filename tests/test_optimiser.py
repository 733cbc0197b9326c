import torch

from rayloom.training.optimiser import Optimiser, Parameter


def test_dense_values_follow_adam(device):
    ours = Parameter(torch.randn(192, device=device), torch.zeros(192, device=device), rate=0.5)
    theirs = ours.value.clone().requires_grad_()
    optimiser, reference = Optimiser([ours]), torch.optim.Adam([theirs], 0.01, betas=(0.9, 0.99), eps=1e-15)
    optimiser.set_rate(0.02)
    for _ in range(30):
        theirs.grad = ours.gradient.normal_().clone()
        optimiser.step(), reference.step()
    torch.testing.assert_close(ours.value, theirs.detach(), atol=1e-5, rtol=1e-4)
    assert not ours.gradient.any()


def test_a_table_moves_each_row_by_its_own_mean_square(device):
    table = Parameter(torch.randn(48, 4, device=device), torch.zeros(48, 4, device=device), is_table=True)
    optimiser, expected, square = Optimiser([table]), table.value.clone(), 0
    optimiser.set_rate(0.01)
    for step in range(1, 30):
        gradient = torch.randn(48, 4, device=device) * (torch.rand(48, 1, device=device) < 0.5)
        table.gradient.copy_(gradient)
        optimiser.step()
        square = 0.99 * square + 0.01 * gradient.square().mean(1, keepdim=True)
        expected -= 0.01 * gradient / (square / (1 - 0.99**step) + 1e-20).sqrt()
    torch.testing.assert_close(table.value, expected, atol=1e-4, rtol=1e-4)
    assert not table.gradient.any()


def test_an_overflowed_gradient_takes_an_ordinary_step(device):
    table = Parameter(*torch.zeros(2, 16, 4, dtype=torch.float16, device=device), is_table=True)
    optimiser = Optimiser([table])
    optimiser.set_rate(0.01)
    table.gradient[3] = torch.inf
    optimiser.step()
    torch.testing.assert_close(table.value[3].float().cpu(), torch.full((4,), -0.01), atol=1e-4, rtol=0)


def test_decay_adds_to_a_tables_gradient(device):
    start, slope = torch.randn(2, 256, 4, device=device)
    decayed = Parameter(start.clone(), slope.clone(), is_table=True, decay=torch.full((1,), 0.3, device=device))
    plain = Parameter(start.clone(), slope + 0.3 * start, is_table=True)
    optimiser = Optimiser([decayed, plain])
    optimiser.set_rate(0.1)
    optimiser.step()
    torch.testing.assert_close(decayed.value, plain.value)
