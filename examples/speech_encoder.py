"""Fine-tune Whisper's pretrained encoder to embed audio clips. It needs transformers.

fastexp train --config-dir examples/conf experiment=speech_encoder dataset.path=FSDD/clips.csv
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import WhisperFeatureExtractor, WhisperModel


class Encoder(nn.Module):
    """The mean of the encoder's states. It calls the layers itself, since Whisper would pad every clip to 30 s."""

    filters: Tensor

    def __init__(self, name: str, sample_rate: int) -> None:
        super().__init__()
        extractor = WhisperFeatureExtractor.from_pretrained(name)
        if sample_rate != extractor.sampling_rate:
            raise ValueError(f"it needs dataset.sample_rate={extractor.sampling_rate}")
        self.n_fft, self.hop = extractor.n_fft, extractor.hop_length
        self.register_buffer("filters", torch.tensor(extractor.mel_filters.T, dtype=torch.float32), persistent=False)
        self.encoder = WhisperModel.from_pretrained(name).encoder

    def forward(self, audio: Tensor, lengths: Tensor) -> Tensor:
        window = torch.hann_window(self.n_fft, device=audio.device)
        power = (
            torch.stft(audio, self.n_fft, self.hop, window=window, pad_mode="constant", return_complex=True).abs() ** 2
        )
        mels = (self.filters @ power).clamp(min=1e-10).log10()
        mels = (mels.maximum(mels.amax((1, 2), keepdim=True) - 8) + 4) / 4

        encoder = self.encoder
        states = F.gelu(encoder.conv2(F.gelu(encoder.conv1(mels)))).mT
        states = states + encoder.embed_positions.weight[: states.shape[1]]
        is_real = torch.arange(states.shape[1], device=audio.device) * 2 * self.hop < lengths[:, None]
        for layer in encoder.layers:
            states = layer(states, is_real[:, None, None])
        return F.normalize((encoder.layer_norm(states) * is_real[..., None]).sum(1))
