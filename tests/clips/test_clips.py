import csv
import gzip
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import av
import numpy as np
import pytest
import soundfile
import torch

from fastexp import InputError
from fastexp.datasets import ClipsDataset
from fastexp.datasets.audio import decoded, read_header
from fastexp.datasets.clips import extraction
from fastexp.datasets.clips import extraction as pieces
from fastexp.features import LogMel
from fastexp.metrics import retrieval_scores


@pytest.fixture
def write(tmp_path):
    generator = np.random.default_rng(0)

    def clip(name, hertz=440, seconds=0.2, rate=16_000, channels=1):
        (path := tmp_path / "raw" / name).parent.mkdir(parents=True, exist_ok=True)
        tone = 0.3 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)
        soundfile.write(path, tone[:, None] + generator.normal(0, 0.001, (len(tone), channels)), rate)
        return path

    return clip


@pytest.fixture
def dataset(tmp_path):
    return lambda name="", **options: ClipsDataset(tmp_path / "raw" / name, cache_dir=tmp_path / "cache", **options)


@pytest.fixture
def rows(write):
    found = [[f"{label}/{k}.wav", label, "train" if k < 2 else "validation"] for label in "ab" for k in range(4)]
    for name, label, _ in found:
        write(name, 300 * (ord(label) - 96))
    return found


def table(rows, header=("path", "label", "split"), separator=",", end="\n"):
    return end.join(separator.join(map(str, row)) for row in [header, *rows])


def test_mixed_formats_rates_and_channels_give_the_same_features(write, dataset):
    kinds = [("wav", 16_000, 1), ("FLAC", 44_100, 2), ("ogg", 48_000, 1), ("wav", 8000, 5)]
    for split in ("train", "val"):
        for k, (suffix, rate, channels) in enumerate(kinds):
            write(f"{split}/{k // 2}/deep/{k}.{suffix}", 1000, 0.5, rate, channels)
    write("train/0/._hidden.wav").write_bytes(b"not audio")
    data = dataset()
    stretches = data.open("val").read(np.arange(4), np.zeros(4, np.uint64)).stretches
    assert stretches.lengths.tolist() == [51] * 4
    levels, bands = stretches.features[:, 25].max(1)
    assert len(set(bands.tolist())) == 1
    assert levels.max() - levels.min() < 0.5
    assert data.info["classes"] == ["0", "1"]


def test_training_takes_crops_that_follow_from_the_seed(write, dataset):
    paths = [
        write(f"{split}/{label}/x.wav", seconds=s)
        for split in ("train", "val")
        for label, s in [("a", 1.5), ("b", 0.1)]
    ]
    whole = torch.from_numpy(LogMel()(soundfile.read(paths[0])[0][None])[0])
    data = dataset(crop_s=0.5)
    features, lengths, _ = (
        data.open("train").read(np.array([0, 0, 1]), np.array([7, 102 + 101, 5], np.uint64)).stretches
    )
    assert lengths.tolist() == [50, 50, 11]
    torch.testing.assert_close(features[:2], torch.stack([whole[7:57], whole[101:]]))
    evaluated = data.open("val").read(np.arange(2), np.zeros(2, np.uint64)).stretches
    assert (evaluated.lengths.tolist(), evaluated.owners.tolist()) == ([37, 38, 38, 38, 11], [0, 0, 0, 0, 1])


@pytest.mark.parametrize(
    "save",
    [
        lambda rows: ("\ufeff" + table(rows, end="\r\n") + "\r\n,,\r\n\r\n").encode(),
        lambda rows: ("sep=;\nMy clips, 2026\n" + table(rows, (" File Name", "LABEL ", "Split"), ";")).encode(),
        lambda rows: table([[k, *row] for k, row in enumerate(rows)], ("", "path", "label", "split"), "\t").encode(),
        lambda rows: table(
            [[f'"{name}"'.replace("/", "\\"), label, split.upper()] for name, label, split in rows]
        ).encode(),
        lambda rows: gzip.compress(table(rows, end="\r").encode()),
    ],
)
def test_tables_as_people_save_them(tmp_path, dataset, rows, save):
    (tmp_path / "raw/clean.csv").write_text(table(rows))
    (tmp_path / "raw/other.csv").write_bytes(save(rows))
    assert dataset("clean.csv").prepare().splits == {"train": 4, "val": 4}
    assert dataset("other.csv").prepare().store == dataset("clean.csv").prepare().store


@pytest.mark.parametrize(
    ("header", "folder"),
    [("filename,fold,target,category", "audio"), ("slice_file_name,fold,classID,class", "audio/fold{}")],
)
def test_tables_with_folds(tmp_path, write, dataset, header, folder):
    rows = [
        [write(f"{folder.format(fold)}/{fold}-{k}.wav").name, fold, k, "xy"[k]]
        for fold in (1, 2, 9, 10)
        for k in (0, 1)
    ]
    (tmp_path / "raw/meta").mkdir()
    (tmp_path / "raw/meta/set.csv").write_text(table(rows, [header]))
    prepared = dataset("meta/set.csv").prepare()
    assert prepared.splits == {"train": 4, "val": 2, "test": 2}
    assert "fold 9 validates and fold 10 tests" in prepared.notes[0]
    with pytest.raises(InputError, match=r"meta/set\.csv"):
        dataset().prepare()


def test_a_table_of_segments(tmp_path, write, dataset):
    write("long.wav", seconds=4)
    rows = [["long.wav", k % 2, "Train" if k < 4 else "dev", k / 2, k / 2 + 0.3] for k in range(8)]
    (tmp_path / "raw/t.csv").write_text(table(rows, ("file", "class", "subset", "start_time", "end_time")))
    stretches = dataset("t.csv").open("val").read(np.arange(4), np.zeros(4, np.uint64)).stretches
    assert stretches.lengths.tolist() == [31] * 4


@pytest.mark.parametrize(
    ("folders", "message"), [(["train", "test", "unlabelled"], "also unlabelled"), (["fold1", "fold2"], "are folds")]
)
def test_folders_that_are_no_classes_are_not_taken_for_them(write, dataset, folders, message):
    for folder in folders:
        write(f"{folder}/dog/a.wav")
    with pytest.raises(InputError, match=message):
        dataset().prepare()


def test_an_mp3_is_read_only_if_it_states_its_length(write):
    path = write("a.mp3", seconds=1)
    assert read_header(path).frames == 16_000
    path.write_bytes(path.read_bytes().replace(b"Xing", b"\0" * 4).replace(b"Info", b"\0" * 4))
    with pytest.raises(InputError, match="no header for its length"):
        read_header(path)


def test_omls_roles_and_start_times_are_kept(tmp_path, dataset, rows):
    extra = [["", "", ""], ["", "", ""], ["True", "False", "0.1"], ["False", "True", ""]] * 2
    header = ("path", "label", "split", "is_query", "is_gallery", "start_time")
    (tmp_path / "raw/df.csv").write_text(table([row + more for row, more in zip(rows, extra, strict=True)], header))
    batch = dataset("df.csv").open("val").read(np.arange(2), np.zeros(2, np.uint64))
    assert (batch.roles.tolist(), batch.stretches.lengths.tolist()) == ([[True, False], [False, True]], [11, 21])


@pytest.mark.parametrize(("n_classes", "size", "n_val", "shared"), [(3, 20, 6, True), (30, 2, 6, False)])
def test_validation_is_held_out_so_that_every_query_has_a_match(write, dataset, n_classes, size, n_val, shared):
    for k in range(n_classes * size):
        write(f"{k // size}/{k}.wav", seconds=0.02)
    train, val = (dataset().open(split).labels.tolist() for split in ("train", "val"))
    assert (len(val), min(map(val.count, val)), bool({*train} & {*val})) == (n_val, 2, shared)
    assert len(set(dataset(limit=4).open("train").labels)) == 2


def test_bad_clips_are_listed_together_or_skipped(tmp_path, monkeypatch, write, dataset, rows):
    write("empty.wav").write_bytes(b"")
    write("none.wav", seconds=0)
    write("text.wav").write_text("not audio")
    for suffix in ("wav", "flac", "ogg"):
        content = (path := write(f"cut.{suffix}", seconds=5)).read_bytes()
        path.write_bytes(content[: len(content) * 2 // 3])
    soundfile.write(write("nan.wav"), np.full(99, np.nan), 8000, "FLOAT")
    bad = ["gone.wav", "empty.wav", "none.wav", "text.wav", "cut.wav", "cut.flac", "cut.ogg", "nan.wav"]
    (tmp_path / "raw/t.csv").write_text(
        table([*rows, *([name, "a", "train"] for name in bad), [write("x.wav").name, "NaN", "train"]])
    )
    with pytest.raises(InputError, match="9 of 17 clips are bad") as raised:
        dataset("t.csv").prepare()
    assert all(f"line {line}: {name} " in str(raised.value) for line, name in enumerate([*bad, "x.wav"], 10))

    prepared = dataset("t.csv", skip_bad_clips=True).prepare()
    assert (prepared.splits, prepared.notes[0][:21]) == ({"train": 4, "val": 4}, "Skipped 9 bad clip(s)")
    monkeypatch.setattr(extraction, "HEADERS_FIRST_FROM_BYTES", 0)
    monkeypatch.setattr(extraction, "decoded", None)
    with pytest.raises(InputError, match=r"line 10: gone\.wav is missing"):
        dataset("t.csv").prepare()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a/0.wav,a\n", "no header with a column `path`"),
        ("path,kind\na/0.wav,a\n", "label_column to one of: path, kind"),
        ("path,label,split\na/0.wav,a,trian\n", "line 2: split is 'trian'"),
        ("path,label\na/0,1.wav,a\n", "line 2: it has 3 fields"),
        ("path,label,label\na/0.wav,a,b\n", "2 columns named label"),
        ('path,label\n"a/0.wav,a\nb/0.wav,b\n', "line 2: its quotes"),
        ("path,label\n", "no rows"),
    ],
)
def test_bad_tables_are_named(tmp_path, dataset, rows, text, message):
    (tmp_path / "raw/t.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        dataset("t.csv").prepare()


def test_many_small_files_are_not_read_again_until_one_changes(monkeypatch, write, dataset):
    monkeypatch.setattr("fastexp.storage.digests.CLOCK_GRAIN_NS", -(10**9))
    paths = [write(f"{k % 2}/{k}.wav", seconds=0.02) for k in range(40)]
    store = dataset().prepare().store
    with monkeypatch.context() as patch:
        patch.setattr("fastexp.storage.digests.digest_file", None)
        assert dataset().prepare().store == store
    write(f"0/{paths[0].name}", 880, seconds=0.03)
    assert dataset().prepare().store != store


def test_it_learns_and_predicts_the_same_in_any_batch(cli, write, tmp_path):
    for k in range(24):
        write(f"{['train', 'val', 'test'][k // 8]}/{k % 2}/{k:02}.wav", 500 + 300 * (k % 2), 0.05 + 0.3 * (k % 8))
    run = cli.clips(f"dataset.path={tmp_path / 'raw'}", "trainer.max_steps=10").succeeded()
    assert {"active_share", "positive_distance", "negative_distance"} < run.steps()[0]["stats"].keys()
    cli.run("predict", run.folder, tmp_path / "raw/test", "--output", "all.npz").succeeded()
    cli.run("predict", run.folder, tmp_path / "raw/test", "--output", "alone.csv", "--batch-size", 1).succeeded()
    together, (_, *alone) = np.load("all.npz"), list(csv.reader((tmp_path / "alone.csv").read_text().splitlines()))
    assert (
        together["paths"].tolist()
        == [row[0] for row in alone]
        == [f"{k % 2}/{k}.wav" for k in (16, 18, 20, 22, 17, 19, 21, 23)]
    )
    np.testing.assert_allclose(together["embeddings"], np.array([row[1:] for row in alone], float), atol=1e-5)
    assert (
        retrieval_scores(together["embeddings"], [0] * 4 + [1] * 4)["map@r"]
        == run.result()["metrics"]["test/map@r"]
        == 1
    )


def test_too_many_labels_are_named(cli):
    cli.clips("sampler.n_labels=13").refused("sampler.n_labels is 13, but there are only 12")


@pytest.mark.slow
def test_the_sweep_on_real_digits_passes(cli, shared):
    path = f"dataset.path={shared / 'data/clips/fsdd/clips.csv'}"
    sweep = cli.clips("-m", "experiment=fsdd", path, "impl=reference,optimized", "trainer.max_steps=12").succeeded()
    assert sweep.result("1")["data"]["splits"] == {"train": 1080, "val": 120, "test": 300}


def to_m4a(path, codec="aac", **options):
    samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    with av.open(converted := path.with_suffix(".m4a"), "w", format="mp4", options=options) as container:
        stream = container.add_stream(codec, rate, layout=["mono", "stereo"][samples.shape[1] - 1])
        frame = av.AudioFrame.from_ndarray(samples.T.copy(), "fltp", stream.layout.name)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return converted


@pytest.mark.parametrize(("codec", "rate", "channels"), [("aac", 16_000, 1), ("aac", 44_100, 2), ("alac", 16_000, 1)])
def test_m4a_decodes_to_the_samples_that_were_encoded(write, codec, rate, channels):
    path = write("a.wav", seconds=(20 * 1024 + 0.5) / rate, rate=rate, channels=channels)
    for span_s in [(0, 0.4), (0.25, None)]:
        with decoded(path, rate, span_s=span_s) as wav, decoded(to_m4a(path, codec), rate, span_s=span_s) as m4a:
            assert abs(m4a.shape[1] - wav.shape[1]) <= rate / 1000  # An M4A states its length in milliseconds.
            assert np.abs(m4a[:, :6000] - wav[:, :6000]).mean() < 0.01


def add_gapless_tag(path, *numbers):
    def box(kind, *parts):
        return (8 + sum(map(len, parts))).to_bytes(4) + kind + b"".join(parts)

    text = " 00000000 {:08X} {:08X} {:016X}".format(*numbers).encode()
    names = box(b"mean", bytes(4), b"com.apple.iTunes"), box(b"name", bytes(4), b"iTunSMPB")
    tags = box(b"ilst", box(b"----", *names, box(b"data", (1).to_bytes(4), bytes(4), text)))
    user_data = box(b"udta", box(b"meta", bytes(4), box(b"hdlr", bytes(8), b"mdirappl", bytes(9)), tags))
    before, _, movie = path.read_bytes().rpartition(b"moov")  # It comes last, so no offset moves.
    path.write_bytes(before[:-4] + box(b"moov", movie, user_data))


@pytest.mark.parametrize(("priming", "has_edit_list"), [(2112, False), (1024, False), (1024, True)])
def test_m4a_with_apples_gapless_tag_has_the_samples_that_were_encoded(write, priming, has_edit_list):
    path = write("a.wav", seconds=1.3)
    samples, rate = soundfile.read(path)
    padding = -(priming + len(samples)) % 1024
    # Apple's encoder states whole frames, and primes with 2,112 samples, where FFmpeg's takes 1,024.
    padded = samples if has_edit_list else np.pad(samples, (priming - 1024, padding))
    soundfile.write(longer := path.with_name("b.wav"), padded, rate)
    add_gapless_tag(m4a := to_m4a(longer, use_editlist=str(int(has_edit_list))), priming, padding, len(samples))
    with decoded(m4a, rate) as found:
        assert found.shape == (1, len(samples))
        assert np.abs(found[0, :] - samples).mean() < 0.01


def test_m4a_is_read_unless_it_has_been_converted(rows, dataset, tmp_path, monkeypatch):
    wavs, fingerprint = sorted(tmp_path.glob("raw/*/*.wav")), dataset().prepare().fingerprint
    m4as = [to_m4a(wav, movflags="faststart") for wav in wavs]
    assert dataset().prepare().fingerprint == fingerprint
    for some in (wavs[:1], wavs[1:]):
        for wav in some:
            wav.unlink()
        assert sum(dataset().prepare().splits.values()) == 8
    m4as[0].write_bytes(m4as[0].read_bytes()[:-300])
    with pytest.raises(InputError, match=r"a/0.m4a is (corrupt or )?truncated"):
        dataset().prepare()
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match="pip install av"):
        dataset(n_mels=20).prepare()


def test_a_stopped_preparation_keeps_its_work(write, dataset, tmp_path, monkeypatch):
    for k in range(40):
        write(f"{'ab'[k % 2]}/{k:02}.wav", seconds=0.05)
    monkeypatch.setattr(pieces, "MEAN_CLIPS", 3)
    whole, decode, seen = ClipsDataset(tmp_path / "raw", cache_dir=tmp_path / "other").prepare(), extraction.decoded, []

    def stopping(path, *arguments, **options):
        seen.append(path)
        if len(seen) == 30:
            raise KeyboardInterrupt
        return decode(path, *arguments, **options)

    monkeypatch.setattr(extraction, "decoded", stopping)
    with pytest.raises(KeyboardInterrupt):
        dataset(threads=1).prepare()
    min(tmp_path.glob("cache/unfinished/*/*.bin")).write_bytes(b"cut by a power failure")
    n_before, resumed = len(seen), dataset().prepare()
    assert 11 <= len(seen) - n_before < 30
    assert resumed.fingerprint == whole.fingerprint
    assert "kept from an unfinished extraction" in resumed.facts[-1]
    assert not list(tmp_path.glob("cache/unfinished/*/*.bin"))


def decoded_paths(monkeypatch):
    seen = []
    monkeypatch.setattr(extraction, "decoded", lambda path, *a, **k: seen.append(path) or decoded(path, *a, **k))
    return seen


def test_a_late_fault_loses_no_work(rows, dataset, tmp_path, monkeypatch):
    (tmp_path / "raw/b/9.wav").write_bytes(b"RIFF")
    with pytest.raises(InputError, match="1 of 9 clips are bad"):
        dataset().prepare()
    seen = decoded_paths(monkeypatch)
    assert sum(dataset(skip_bad_clips=True).prepare().splits.values()) == 8
    assert seen == [tmp_path / "raw/b/9.wav"]


def test_a_clip_that_was_out_of_reach_is_tried_again(rows, dataset, tmp_path, monkeypatch):
    whole, clip = ClipsDataset(tmp_path / "raw", cache_dir=tmp_path / "other").prepare(), tmp_path / "raw/a/2.wav"
    with monkeypatch.context() as unmounted:
        unmounted.setattr(
            extraction, "decoded", lambda path, *a, **k: decoded(path / "x" if path == clip else path, *a, **k)
        )
        with pytest.raises(InputError, match=r"a/2\.wav is missing"):
            dataset().prepare()
    seen = decoded_paths(monkeypatch)
    assert dataset().prepare().fingerprint == whole.fingerprint
    assert seen == [clip]


@pytest.mark.parametrize("has_room", [True, False])
def test_a_stop_while_copying_loses_work_only_on_a_full_disk(rows, dataset, tmp_path, monkeypatch, has_room):
    monkeypatch.setattr(pieces, "MEAN_CLIPS", 1)
    if not has_room:
        monkeypatch.setattr(pieces.shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    whole = ClipsDataset(tmp_path / "raw", cache_dir=tmp_path / "other").prepare()
    with monkeypatch.context() as stopping:
        stopping.setattr("fastexp.storage.writer.StoreWriter.put", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            dataset().prepare()
    seen = decoded_paths(monkeypatch)
    assert dataset().prepare().fingerprint == whole.fingerprint
    assert len(seen) == (0 if has_room else 8)
    assert not list(tmp_path.glob("cache/unfinished/*/[!.]*"))


def test_float16_rounds_the_store_and_not_the_batches(rows, dataset):
    full, half = (dataset(dtype=dtype) for dtype in ("float32", "float16"))
    assert half.store["train/features"].dtype == np.float16
    expected, found = (data.open("val")[0].stretches.features for data in (full, half))
    torch.testing.assert_close(found, expected.half().float(), rtol=0, atol=0)


def test_categories_come_from_omls_column(rows, dataset, tmp_path):
    def categories(of_row):
        header = ("path", "label", "split", "category")
        (tmp_path / "raw/t.csv").write_text(table([[*row, of_row(row)] for row in rows], header))
        return dataset("t.csv").open("train").categories

    assert categories(lambda row: row[1].upper()) == {0: "A", 1: "B"}
    assert categories(lambda row: "same") == {0: "same", 1: "same"}
    with pytest.raises(InputError, match="one category for each class"):
        categories(lambda row: row[0])
    with pytest.raises(InputError, match="column `category`"):
        _ = dataset().open("train").categories
