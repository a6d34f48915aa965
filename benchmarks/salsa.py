"""Extracting spatial features on one thread: SALSA beside its own STFT and its eigensolver form, and the others."""

import argparse
import sys
from collections import deque
from functools import partial
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness import interleaved_times, median_ratio, spread_ms, target
from fastexp.datasets.seld.demo import make_scene
from fastexp.features import MelGcc, MelIntensity, Salsa, SalsaLite
from fastexp.features.extractor import AudioFormat
from fastexp.support.machine import describe_machine

SECONDS = 20


def scene(audio_format: AudioFormat, *, busy: bool) -> NDArray[np.float32]:
    """A busy one adds broadband bursts, which lift most cells above the noise floor."""
    generator = np.random.default_rng(0)
    audio, _ = make_scene(generator, audio_format, 10 * SECONDS)
    bursts = generator.normal(0, 0.05, audio.shape[1]) * (np.arange(audio.shape[1]) // 2400 % 10 > 2)
    gains = np.array([[1], [0.6], [0], [0.8]]) if audio_format == "foa" else 1
    samples: NDArray[np.float32] = (audio + busy * gains * bursts).astype(np.float32)
    return samples


def run(audio_format: AudioFormat, busy: bool, rounds: int) -> bool:
    audio, ours = scene(audio_format, busy=busy), Salsa(audio_format=audio_format)
    reference = Salsa(audio_format=audio_format, impl="reference")
    features = ours(audio)
    assert ours.find_difference(iter([(reference(audio), features)])) is None
    others = (
        {"mel and intensity": MelIntensity()}
        if audio_format == "foa"
        else {"SALSA-Lite": SalsaLite(), "mel and GCC": MelGcc()}
    )
    calls = {
        name: partial(extractor, audio) for name, extractor in {"eigh": reference, "optimized": ours, **others}.items()
    }
    spans = list(ours.stft.spans(features.shape[1]))
    times = interleaved_times(
        {"floor: STFT": lambda: deque((ours.stft(audio, *span) for span in spans), 0), **calls}, rounds
    )

    share = features[4:, :, : len(ours.plan.bins)].any(0).mean()
    print(f"\n{audio_format}, {share:.0%} of the cells with a direction: median ms a second of audio (quartiles)")
    for name, values in times.items():
        print(f"  {name:20} {spread_ms([value / SECONDS for value in values], 2):>28}")
    bound = 15 if busy and audio_format == "foa" else 1
    return all(
        [
            target("against its STFT", median_ratio(times["optimized"], times["floor: STFT"]), at_most=6),
            target("against eigh", median_ratio(times["eigh"], times["optimized"]), at_least=bound),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    print(describe_machine())
    met = [run(audio_format, busy, rounds) for audio_format in get_args(AudioFormat) for busy in (True, False)]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
