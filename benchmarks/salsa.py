"""Extracting spatial features on one thread: SALSA beside its own STFT and its eigensolver form, and the others."""

from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness import interleaved_times
from benchmarks.scorecard import Scorecard, main
from fastexp.datasets.seld.demo import make_scene
from fastexp.features import MelGcc, MelIntensity, Salsa, SalsaLite
from fastexp.features.extractor import AudioFormat, SpatialExtractor

SECONDS, ROUNDS = 20, 11


def scene(audio_format: AudioFormat) -> NDArray[np.float32]:
    """A busy one, with broadband bursts, which lift most cells above the noise floor."""
    generator = np.random.default_rng(0)
    audio, _ = make_scene(generator, audio_format, 10 * SECONDS)
    bursts = generator.normal(0, 0.05, audio.shape[1]) * (np.arange(audio.shape[1]) // 2400 % 10 > 2)
    gains = np.array([[1], [0.6], [0], [0.8]]) if audio_format == "foa" else 1
    samples: NDArray[np.float32] = (audio + gains * bursts).astype(np.float32)
    return samples


def compare(card: Scorecard, audio_format: AudioFormat, others: dict[str, SpatialExtractor]) -> None:
    audio, ours = scene(audio_format), Salsa(audio_format=audio_format)
    reference = Salsa(audio_format=audio_format, impl="reference")
    features = ours(audio)
    assert ours.find_difference(iter([(reference(audio), features)])) is None
    spans = list(ours.stft.spans(features.shape[1]))
    calls: dict[str, Callable[[], object]] = {"STFT": lambda: deque((ours.stft(audio, *span) for span in spans), 0)}
    calls |= {name: partial(each, audio) for name, each in {"SALSA": ours, **others, "eigh": reference}.items()}
    times = interleaved_times(calls, ROUNDS, per=SECONDS)
    card.costs(f"SALSA of a second, {audio_format.upper()}", times["SALSA"], "its STFT", times["STFT"], at_most=3)
    card.faster("", times["SALSA"], "batched `eigh`", times["eigh"], at_least=15 if audio_format == "foa" else 1)
    for name in others:
        card.costs(name, times[name], "its STFT", times["STFT"])


def run(card: Scorecard) -> None:
    compare(card, "foa", {"Log-mel with intensity vectors": MelIntensity()})
    compare(card, "mic", {"SALSA-Lite": SalsaLite(), "Log-mel with GCC-PHAT": MelGcc()})


if __name__ == "__main__":
    main(run)
