"""Synthetic scenes: sounds of a few kinds that overlap and move, with echoes and noise from all around."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

from fastexp.features.extractor import SPEED_OF_SOUND, AudioFormat
from fastexp.metrics.seld.events import FRAMES_PER_S, LAYOUTS, STEREO, Events, to_vectors, write_events

RATE, SCENE_FRAMES, N_CLASSES = 24_000, 80, 4
FRAME_SAMPLES = RATE // FRAMES_PER_S
CAPSULES_M = 0.042 * to_vectors([45, -45, 135, -135], [35, -35, -35, 35])
N_TRACKS, N_ECHOES = 2, 2
MAX_DEGREES_PER_FRAME = 3
DISTANCES_M, LEVEL_AT_1_M = (0.5, 3.0), 0.05
HALF_VIEW_DEGREES = 50

Signal = NDArray[np.float64]


def write_demo(folder: Path, audio_format: AudioFormat, n_scenes: int, has_distances: bool = False) -> None:
    """Write `n_scenes` training scenes, and a sixth as many each for validation and test."""
    n_held_out = -(-n_scenes // 6)
    layout = STEREO if audio_format == "stereo" else LAYOUTS[5 + has_distances]
    for number, (split, count) in enumerate([("train", n_scenes), ("val", n_held_out), ("test", n_held_out)]):
        (folder / split).mkdir(parents=True)
        for k in range(count):
            audio, events = make_scene(np.random.default_rng([number, k]), audio_format, has_distances=has_distances)
            soundfile.write(folder / split / f"scene{k:04}.wav", audio.T, RATE, "PCM_16")
            write_events(folder / split / f"scene{k:04}.csv", events, layout)


def make_scene(
    generator: np.random.Generator,
    audio_format: AudioFormat,
    n_frames: int = SCENE_FRAMES,
    *,
    has_distances: bool = False,
) -> tuple[Signal, Events]:
    """Return (4, samples) audio at 24 kHz, and its events. Up to two sources overlap, perhaps of one class; half move.

    A distant source is quieter, but its echoes are not. Stereo has two channels, and sources near the horizon.
    """
    if is_stereo := audio_format == "stereo":
        audio_format, has_distances = "foa", True
    audio = generator.normal(0, 0.002, (4, n_frames * FRAME_SAMPLES))
    parts = [Events.of([], [], [])]
    for track in range(N_TRACKS):
        for frames in _spans(generator, n_frames):
            kind, speed = generator.integers(N_CLASSES), generator.choice([-1, 0, 0, 1]) * generator.random()
            azimuths = generator.uniform(-180, 180) + speed * MAX_DEGREES_PER_FRAME * np.arange(len(frames))
            directions = to_vectors(
                azimuths, np.full(len(frames), generator.uniform(-45, 45) / (3 if is_stereo else 1))
            )
            sound, level = _sound(int(kind), len(frames) * FRAME_SAMPLES, generator), generator.uniform(0.02, 0.08)
            distance = np.nan
            if has_distances:
                distance = round(np.exp(generator.uniform(*np.log(DISTANCES_M))), 2)
                level = LEVEL_AT_1_M * generator.uniform(0.85, 1.15)
            direct, echo = (level * sound / distance, 0.05) if has_distances else (level * sound, 0.15)
            _add(audio[:, frames[0] * FRAME_SAMPLES :], direct, directions, audio_format)
            for _ in range(N_ECHOES):
                wall = to_vectors([generator.uniform(-180, 180)], [generator.uniform(-60, 60)])
                delay = generator.integers(200, 1200)
                _add(audio[:, frames[0] * FRAME_SAMPLES + delay :], echo * (level * sound), wall, audio_format)
            onscreen = np.cos(np.radians(azimuths)) > np.cos(np.radians(HALF_VIEW_DEGREES))
            parts.append(Events.of(frames, kind, directions, track, distance, onscreen))
    events = Events.joined(parts)
    if is_stereo:  # Two cardioids that point left and right, as DCASE 2025 makes them.
        audio, events = np.stack([audio[0] + audio[1], audio[0] - audio[1]]), events.folded()
    return audio.clip(-1, 1), events.take(np.argsort(events.frames, kind="stable"))


def _spans(generator: np.random.Generator, n_frames: int) -> Iterator[NDArray[np.int64]]:
    start = int(generator.integers(15))
    while start < n_frames - 2:
        stop = min(start + int(generator.integers(8, 25)), n_frames)
        yield np.arange(start, stop)
        start = stop + int(generator.integers(4, 22))


def _sound(kind: int, n_samples: int, generator: np.random.Generator) -> Signal:
    """Return a low buzz, a warbling whistle, a hiss or a rattle, by `kind`, with standard deviation 1."""
    seconds, vary = np.arange(n_samples) / RATE, generator.uniform(0.85, 1.15)
    if kind == 0:
        sound = sum(np.sin(2 * np.pi * 150 * vary * order * seconds) / order**0.5 for order in range(1, 9))
    elif kind == 1:
        phase = 2 * np.pi * 1500 * vary * seconds + 25 * np.sin(2 * np.pi * 6 * seconds)
        sound = np.sin(phase) + 0.4 * np.sin(2 * phase)
    else:
        centre, width = (3600, 1000) if kind == 2 else (2000, 900)
        band = np.exp(-np.square((np.fft.rfftfreq(n_samples, 1 / RATE) - centre * vary) / width))
        sound = np.fft.irfft(np.fft.rfft(generator.normal(size=n_samples)) * band, n_samples)
        sound *= 1 if kind == 2 else np.exp(-4 * (seconds * 14 * vary % 1))
    fades = np.minimum(np.minimum(seconds, seconds[::-1]) / 0.01, 1)
    return np.asarray(sound / np.std(sound) * fades)


def _add(audio: Signal, sound: Signal, directions: Signal, audio_format: AudioFormat) -> None:
    """Mix `sound` into `audio`, moving evenly through `directions`. The microphones are modelled in free field."""
    times = np.arange(len(sound))
    moments = (np.arange(len(directions)) + 0.5) * len(sound) / len(directions)
    moving = np.stack([np.interp(times, moments, axis) for axis in directions.T])
    if audio_format == "foa":
        channels = sound * np.concatenate([np.ones((1, len(sound))), moving[[1, 2, 0]]])
    else:
        leads = CAPSULES_M @ moving * RATE / SPEED_OF_SOUND
        channels = np.stack([np.interp(times + lead, times, sound) for lead in leads])
    audio[:, : len(sound)] += channels[:, : audio.shape[1]]
