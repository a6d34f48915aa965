"""Synthetic words: each class is a glide through its own vowels, at a random pitch and pace, with noise."""

from pathlib import Path

import numpy as np
import soundfile

RATE = 8000
SPLITS = {"train": (384, 8), "val": (72, 2), "test": (72, 2)}
"""The clips that the classes share among them, and the fewest that each gets."""


def write_demo(folder: Path, n_classes: int) -> None:
    generator = np.random.default_rng(0)
    words = generator.uniform([[300], [1000]], [[900], [2800]], (n_classes, 2, 3))  # two formants, at three moments
    for split, (shared, fewest) in SPLITS.items():
        for label, formants in enumerate(words):
            (place := folder / split / f"word{label:02}").mkdir(parents=True)
            for take in range(max(shared // n_classes, fewest)):
                soundfile.write(place / f"{take:02}.wav", _say(formants, generator), RATE, "PCM_16")


def _say(formants: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    progress = np.linspace(0, 1, int(generator.uniform(0.3, 0.8) * RATE))
    pitch = generator.uniform(100, 240) * (1 + generator.uniform(-0.15, 0.15) * progress)
    orders = np.arange(1, int(0.45 * RATE / pitch.max()))[:, None]
    tracks = [np.interp(progress, [0, 0.5, 1], track * generator.normal(1, 0.06, 3)) for track in formants]
    gains = sum(1 / (1 + np.square((orders * pitch - track) / 120)) for track in tracks)
    envelope = np.sin(np.pi * progress).clip(0) ** 0.5
    voice = (gains * np.sin(orders * (2 * np.pi * pitch.cumsum() / RATE))).sum(0) * envelope
    noisy = voice / voice.std() + generator.normal(0, generator.uniform(0.1, 0.7), len(voice))
    samples: np.ndarray = generator.uniform(0.1, 0.9) * noisy / np.abs(noisy).max()
    return samples
