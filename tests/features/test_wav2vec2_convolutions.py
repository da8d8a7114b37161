"""wav2vec2's convolutions on padded batches, compared with transformers on one unpadded clip at a time."""

import pytest
import torch
import transformers as hf
from helpers import DEVICE
from torch import nn

from affectnet.features.wav2vec2_convolutions import FourierConvolution, UnpaddedFeatureEncoder


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("architecture", ["wav2vec2", "wav2vec2-pre-norm"])
@pytest.mark.parametrize("frames_per_tile", [1, 12, 4096])
def test_padded_batch_matches_transformers(tiny, architecture, frames_per_tile):
    stock = hf.AutoModel.from_pretrained(tiny(architecture)).feature_extractor
    sample_counts = [400, 719, 720, 11_000]
    waveforms = torch.randn(4, 11_000) + 0.5  # The padding is not zero either.
    expected = [stock(waveform[None, :count])[0].T for waveform, count in zip(waveforms, sample_counts, strict=True)]
    encoder = UnpaddedFeatureEncoder(stock).to(DEVICE)
    encoder.sample_counts = sample_counts
    for actual in (
        encoder.encode_batch(waveforms.to(DEVICE), sample_counts, frames_per_tile),
        encoder(waveforms.to(DEVICE)).mT,
    ):
        assert actual.shape == (4, *expected[-1].shape)
        assert actual.isfinite().all()
        for frames, expected_frames in zip(actual.cpu(), expected, strict=True):
            torch.testing.assert_close(frames[: len(expected_frames)], expected_frames, rtol=1e-4, atol=1e-5)


def test_group_norm_resolves_weak_high_frequencies(tiny):
    stock = hf.AutoModel.from_pretrained(tiny("wav2vec2")).feature_extractor
    stock.conv_layers[0].conv.weight[0, 0] = 100 * torch.tensor([1.0, -4, 6, -4, 1, 0, 0, 0, 0, 0])
    waveforms = (torch.arange(8000) / 20).sin()[None] + 1e-4 * torch.randn(1, 8000)
    actual = UnpaddedFeatureEncoder(stock).encode_batch(waveforms, [8000], 32).mT
    torch.testing.assert_close(actual, stock.double()(waveforms.double()).float(), rtol=0, atol=1e-3)


@pytest.mark.parametrize(("kernel_size", "group_count"), [(128, 4), (16, 1), (19, 8), (1, 2)])
def test_fourier_convolution_matches_conv1d(kernel_size, group_count):
    convolution = nn.Conv1d(8, 8, kernel_size, padding=kernel_size // 2, groups=group_count)
    convolution = nn.utils.parametrizations.weight_norm(convolution, dim=2)
    fourier_convolution = FourierConvolution(convolution)
    for frame_count in [1, 2, 64, 65, 66, *torch.randint(1, 400, (5,)).tolist()]:
        inputs = torch.randn(3, frame_count, 8).mT
        torch.testing.assert_close(fourier_convolution(inputs), convolution(inputs))
