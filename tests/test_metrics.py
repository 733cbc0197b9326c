"""Image scores, held against scikit-image."""

import sys
from types import SimpleNamespace
from urllib.error import URLError

import numpy as np
import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from rayloom.errors import RayloomError
from rayloom.scene import metrics


def pair(height, width, low=0, noise=20):
    random = np.random.default_rng(0)
    a = random.integers(low, 256, (height, width, 3))
    b = (a + random.integers(-noise, noise + 1, a.shape)).clip(0, 255)
    return torch.from_numpy(a.astype(np.uint8)), torch.from_numpy(b.astype(np.uint8))


def test_to_bytes_rounds_and_clamps():
    assert metrics.to_bytes(torch.tensor([-1, 0.4 / 255, 0.6 / 255, 1, 2])).tolist() == [0, 0, 1, 255, 255]


def test_over_white():
    rgba = torch.tensor([[10, 20, 30, 255], [10, 20, 30, 0], [0, 100, 255, 51]], dtype=torch.uint8)
    assert metrics.over_white(rgba).tolist() == [[10, 20, 30], [255, 255, 255], [204, 224, 255]]


@pytest.mark.parametrize("pictures", [pair(11, 11), pair(40, 23), pair(40, 40, noise=255), pair(50, 50, 254, 1)])
def test_scores_match_scikit_image(pictures):
    a, b = (picture.numpy() for picture in pictures)
    expected = structural_similarity(a, b, channel_axis=2, gaussian_weights=True, use_sample_covariance=False)
    assert metrics.ssim(*pictures) == pytest.approx(expected, abs=1e-5)
    assert metrics.psnr(*pictures) == pytest.approx(peak_signal_noise_ratio(a, b))


def test_identical_pictures_have_finite_best_scores():
    a, _ = pair(12, 12)
    assert (metrics.psnr(a, a), metrics.ssim(a, a)) == (100, 1)


def test_unfit_pictures_are_refused():
    with pytest.raises(RayloomError, match="at least 11 pixels"):
        metrics.ssim(*pair(10, 50))
    with pytest.raises(RayloomError, match="at least 16 pixels"):
        metrics.lpips(*pair(50, 15))
    a, b = pair(12, 12)
    for other in (b[:1], b / 255):
        with pytest.raises(ValueError, match="uint8 pictures of one size"):
            metrics.psnr(a, other)


@pytest.fixture
def install_lpips(monkeypatch):
    """Puts a stand-in where the package would be, since the real one downloads half a gigabyte."""
    metrics._lpips_network.cache_clear()
    yield lambda package: monkeypatch.setitem(sys.modules, "lpips", package)
    metrics._lpips_network.cache_clear()


def test_lpips_loads_once_quietly_and_gets_values_from_minus_one_to_one(install_lpips, capsys):
    class Network(torch.nn.Module):
        def __init__(self, net, verbose):
            super().__init__()
            print("loading", net)

        def forward(self, a, b):
            assert a.shape == b.shape == (1, 3, 16, 20)
            return 10 * a.mean() + b.mean()

    install_lpips(SimpleNamespace(LPIPS=Network))
    black = torch.zeros(16, 20, 3, dtype=torch.uint8)
    assert [metrics.lpips(black, black + 255), metrics.lpips(black + 255, black)] == [-9, 9]
    assert tuple(capsys.readouterr()) == ("", "loading vgg\n")


def test_lpips_without_its_package_or_its_weights(install_lpips):
    def offline(**options):
        raise URLError("no network")

    install_lpips(None)
    assert not metrics.lpips_available()
    with pytest.raises(RayloomError, match=r"rayloom\[lpips\]"):
        metrics.lpips(*pair(16, 16))
    install_lpips(SimpleNamespace(LPIPS=offline))
    with pytest.raises(RayloomError, match="could not be downloaded"):
        metrics.lpips(*pair(16, 16))
