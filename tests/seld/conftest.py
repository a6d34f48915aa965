import numpy as np
import pytest
import soundfile

from fastexp.datasets import SeldDataset
from fastexp.datasets.seld.demo import make_scene
from fastexp.metrics.seld.events import write_events


@pytest.fixture
def record(tmp_path):
    """Writes a scene below raw/, with its labels beside it or, in DCASE's folders, in metadata_dev."""
    seeds = iter(range(1000))

    def write(name, seconds=2.0, audio_format="foa", **options):
        audio, events = make_scene(np.random.default_rng(next(seeds)), audio_format, int(np.ceil(seconds * 10)))
        (path := tmp_path / "raw" / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, audio.T[: round(seconds * 24_000)], 24_000, **options)
        write_events(
            tmp_path / "raw" / name.replace(f"{audio_format}_dev", "metadata_dev").replace(path.suffix, ".csv"), events
        )
        return path

    return write


@pytest.fixture
def dataset(tmp_path):
    def build(path=tmp_path / "raw", **options):
        plain = {
            "window_s": 1.0,
            "hop_s": 0.5,
            "channel_swap": 0,
            "frequency_shift": 0,
            "cache_dir": tmp_path / "cache",
        }
        return SeldDataset(path, **plain | options)

    return build
