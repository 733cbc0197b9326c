"""SNeRG's features, for a field that has none.

An autoencoder finds them: its encoder reads a voxel's harmonics, and its decoder is the tiny network itself.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from rayloom.baked.deferred import NETWORK, OPACITY
from rayloom.baked.harmonic_voxels import FUNCTIONS
from rayloom.baked.projection import DIRECTIONS, cap_directions
from rayloom.baked.volume import Projected
from rayloom.compute import devices
from rayloom.compute.mlp.choice import evaluator
from rayloom.compute.mlp.network import Layer, Network, Output
from rayloom.nn.encoding import spherical_harmonics
from rayloom.training.optimiser import Optimiser, Parameter

_ENCODER = Network((3 * FUNCTIONS + 4,), (Layer((0,), 32), Layer((1,), OPACITY, relu=False)), (Output(2, OPACITY),))
_COLOUR_REACH, _FEATURE_REACH = 0.1, 0.25  # of one unit of the encoder's result
_CHANNEL_GAIN, _HARMONIC_GAIN, _LAST_LAYER_GAIN = 4.0, 2.0, 0.3
_RATE, _PASSES = 0.02, 8
_ON_CPU, _ON_GPU = (2**11, 1000), (2**14, 250)  # voxels in a batch, and the most steps


def _description(voxels: Projected, harmonics: Tensor) -> Tensor:
    """What the encoder reads: how the colour changes, its mean, the side that it is seen from, and a constant."""
    changes, side = voxels.coefficients[:, 3:], harmonics[voxels.cap, 1:4]
    return torch.cat([changes, voxels.colour - 0.5, 2 * side, torch.ones_like(side[:, :1])], 1)


def _channels(code: Tensor, colour: Tensor) -> Tensor:
    return torch.cat([colour + _COLOUR_REACH * code[:, :3], 0.5 + _FEATURE_REACH * code[:, 3:]], 1).clamp(0, 1)


def _for_plain_inputs(decoder: Tensor) -> Tensor:
    """Folds the centring of its inputs into the first layer, where the opacity serves as a bias."""
    of_channels, of_harmonics = (block.of(decoder) for block in NETWORK.blocks[:2])
    of_channels[:, :OPACITY] *= _CHANNEL_GAIN
    of_channels[:, OPACITY] -= 0.5 * of_channels[:, :OPACITY].sum(1)
    of_harmonics *= _HARMONIC_GAIN
    return decoder


class FeatureCoder:
    """Fits itself to `examples`, the more to those that are seen more. `decoder` are the tiny network's weights."""

    def __init__(self, examples: Projected) -> None:
        device, generator = examples.colour.device, torch.Generator().manual_seed(0)
        self._harmonics = spherical_harmonics(cap_directions().flatten(0, 1).to(device))
        weights = []
        for network in (_ENCODER, NETWORK):
            initial = network.initial_weights(generator)
            network.blocks[-1].of(initial).mul_(_LAST_LAYER_GAIN)
            weights.append(initial.to(device))
        batch, most = _ON_GPU if devices.is_gpu(device) else _ON_CPU
        steps = min(1 + _PASSES * len(examples.cap) // batch, most)
        picks = torch.multinomial(examples.seen.cpu(), steps * batch, True, generator=generator).view(steps, batch)
        turns = torch.randint(DIRECTIONS, picks.shape, generator=generator)
        self._fit(weights, examples, picks.to(device), turns.to(device))
        self._encoder, self.decoder = weights[0], _for_plain_inputs(weights[1])

    def _fit(self, weights: list[Tensor], examples: Projected, picks: Tensor, turns: Tensor) -> None:
        """The decoder gets centred inputs of about unit size, which it learns from far sooner."""
        described, count = _description(examples, self._harmonics), picks.shape[1]
        encoder, decoder = map(evaluator, (_ENCODER, NETWORK), weights)
        optimiser = Optimiser([Parameter(each, torch.zeros_like(each)) for each in weights])
        d_encoder, d_decoder = (each.gradient for each in optimiser.parameters)
        code, shading, d_centred = (described.new_empty(count, width) for width in (OPACITY, 3, OPACITY + 1))
        reaches = code.new_tensor([_COLOUR_REACH] * 3 + [_FEATURE_REACH] * (OPACITY - 3))
        for step, (voxels, turn) in enumerate(zip(picks, turns, strict=True)):
            encoder.load()
            decoder.load()
            given, colour, cap, coefficients = (
                each.index_select(0, voxels)
                for each in (described, examples.colour, examples.cap, examples.coefficients)
            )
            harmonics = self._harmonics.index_select(0, cap + turn)
            wanted = (harmonics[:, None, :FUNCTIONS] @ coefficients.view(-1, FUNCTIONS, 3))[:, 0].sigmoid()
            encoder.forward(count, [given], [code])
            channels = _channels(code, colour)
            inputs = pad(_CHANNEL_GAIN * (channels - 0.5), (0, 1), value=1), _HARMONIC_GAIN * harmonics
            decoder.forward(count, inputs, [shading])
            error = channels[:, :3] + shading - 0.5 - wanted
            decoder.backward(count, None, inputs, [error], [d_centred, None], d_decoder)
            d_channels = _CHANNEL_GAIN * d_centred[:, :OPACITY] + pad(error, (0, OPACITY - 3))
            d_code = d_channels * reaches * (channels.frac() > 0)  # none where it was clamped
            encoder.backward(count, None, [given], [d_code], [None], d_encoder)
            optimiser.set_rate(_RATE * (1 - step / len(picks)))
            optimiser.step()

    def channels(self, voxels: Projected) -> Tensor:
        """(voxels, 7) from 0 to 1: the diffuse colour, and the features."""
        return _channels(_ENCODER.evaluate(self._encoder, _description(voxels, self._harmonics))[0], voxels.colour)
