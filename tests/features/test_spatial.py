import numpy as np
import pytest

from fastexp import InputError
from fastexp.features import LogMel, MelGcc, MelIntensity, Salsa, SalsaLite, salsa
from fastexp.features import extractor as stft

SIDES = ["reference", "optimized"]


@pytest.fixture
def audio(golden):
    return {name: samples / 32768 for name, samples in np.load(golden("seld/audio.npz")).items()}


def assert_levels(found, expected, last_frame_db=0.2):
    assert (found.shape, found.dtype) == (expected.shape, np.float32)
    np.testing.assert_allclose(found[:4, :-1], expected[:4, :-1], rtol=0, atol=0.02)
    np.testing.assert_allclose(found[:4, -1], expected[:4, -1], rtol=0, atol=last_frame_db)


def assert_salsa(found, expected):
    assert_levels(found, expected)
    ours, theirs = found[4:].any(0), expected[4:].any(0)
    assert (ours != theirs).sum() <= max(2, theirs.sum() // 1000)
    np.testing.assert_allclose(found[4:, ours & theirs], expected[4:, ours & theirs], rtol=0, atol=1e-3)


@pytest.mark.parametrize("impl", SIDES)
@pytest.mark.parametrize("audio_format", ["foa", "mic"])
def test_golden_salsa(golden, audio, impl, audio_format):
    found = salsa(audio[audio_format], audio_format=audio_format, impl=impl)
    assert_salsa(found, np.load(golden("seld/salsa.npz"))[audio_format])


@pytest.mark.parametrize("impl", SIDES)
def test_golden_salsa_of_a_real_recording(golden, impl):
    saved = np.load(golden("seld/salsa_real.npz"))
    assert_salsa(salsa(saved["audio"] / 32768, impl=impl), saved["foa"])


def test_golden_salsa_lite(golden, audio):
    found, expected = SalsaLite()(audio["mic"]), np.load(golden("seld/salsa_lite.npz"))["mic"]
    assert_levels(found, expected)
    periods, gaps = 343 * 512 / 24000 / np.arange(1, 192), np.abs(found[4:] - expected[4:])
    assert np.minimum(gaps, np.abs(gaps - periods)).max() < 1e-3


@pytest.mark.parametrize(("make", "key"), [(MelIntensity, "foa_iv"), (MelGcc, "mic_gcc")])
@pytest.mark.parametrize(("variant", "file", "step"), [("salsa", "mel_salsa_repo", 2), ("baseline", "mel_baseline", 1)])
def test_golden_mel(golden, audio, make, key, variant, file, step):
    extractor, saved = make(variant=variant), np.load(golden(f"seld/{file}.npz"))
    found = extractor(audio[extractor.audio_format])[:, ::step]
    assert_levels(found, saved[key], 0.2 if variant == "salsa" else 0.02)
    np.testing.assert_allclose(found[4:], saved[key][4:], rtol=0, atol=5e-5)
    assert found.shape[::2] == (extractor.n_channels, extractor.n_columns)


def odd_signals():
    generator = np.random.default_rng(0)
    bursts = generator.normal(size=9000) * (np.arange(9000) // 1500 % 2) * 0.1
    gains = np.array([[1], [0.6], [0], [-0.8]])
    yield from (
        {"silence": np.zeros((4, 4000)), "one source": gains * bursts, "equal": np.tile(bursts, (4, 1))}
    ).items()
    yield "only the first", np.eye(4)[:, :1] * bursts
    yield "all but the first", gains[[2, 0, 1, 3]] * bursts
    yield "loud", 3e4 * (gains * bursts + 0.02 * generator.normal(size=(4, 9000)))
    for n_samples in (1, 2, 255, 300, 1000):
        yield (
            f"{n_samples} samples",
            gains * generator.normal(size=n_samples) + 0.1 * generator.normal(size=(4, n_samples)),
        )


@pytest.mark.parametrize("samples", [pytest.param(samples, id=name) for name, samples in odd_signals()])
@pytest.mark.parametrize("options", [{}, {"audio_format": "mic"}, {"n_fft": 256, "hop_length": 150}], ids=str)
def test_the_sides_of_salsa_agree_on_odd_signals(samples, options):
    expected, found = (Salsa(impl=impl, **options)(samples) for impl in SIDES)
    assert np.isfinite(found).all()
    assert Salsa(**options).find_difference(iter([(expected, found)])) is None


def test_salsa_finds_a_sources_direction_and_none_without_one():
    signals = dict(odd_signals())
    directions = salsa(signals["one source"])[4:]
    assert directions.any(0).mean() > 0.2
    assert np.abs(directions[:, directions.any(0)].T - [0.6, 0, -0.8]).max() < 1e-3
    assert not salsa(signals["only the first"])[4:].any()


@pytest.mark.parametrize(
    ("place", "change", "words"),
    [(np.s_[2, 5, 7], 0.03, "features[2, 5, 7]"), (np.s_[5], 0.002, "features[5,"), (np.s_[4:, 80], np.nan, "is nan")],
)
def test_a_difference_between_extractions_is_found(audio, place, change, words):
    expected = salsa(audio["foa"])
    found = expected.copy()
    found[place] += change
    assert words in Salsa().find_difference(iter([(expected, found)]))
    found = expected * (np.arange(161) != 80)[:, None]
    found[:4] = expected[:4]
    assert "on one side only" in Salsa().find_difference(iter([(expected, found)]))


@pytest.mark.parametrize(
    "extractor", [Salsa(), SalsaLite(), MelIntensity(variant="baseline"), MelGcc(), LogMel()], ids=repr
)
def test_blocks_change_nothing_and_silence_is_finite(monkeypatch, audio, extractor):
    samples = audio["mic"][: extractor.audio_channels, :20_011]
    whole = extractor(samples)
    monkeypatch.setattr(stft, "BLOCK_SAMPLES", 3000)
    np.testing.assert_allclose(extractor(samples), whole, rtol=0, atol=1e-5)
    assert whole.shape[1] == extractor.n_frames(20_011)
    assert np.isfinite(extractor(0 * samples[:, :100])).all()


def test_another_rate_is_resampled():
    def tone(rate):
        return np.tile(np.sin(2 * np.pi * 3000 * np.arange(rate) / rate), (4, 1))

    np.testing.assert_allclose(
        salsa(tone(44_100), sample_rate=44_100)[:4, 5:-5, 63], salsa(tone(24_000))[:4, 5:-5, 63], atol=0.01
    )


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (np.zeros((900, 4)), r"shape \(4, samples\)"),
        (np.zeros((4, 9), np.int16), "32768"),
        (np.full((4, 9), np.nan), "NaN"),
    ],
)
def test_bad_audio_is_named(samples, message):
    with pytest.raises(InputError, match=message):
        salsa(samples)
