"""One set of clips in the layouts of Kaldi, NeMo, Hugging Face and Speech Commands."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from fastexp import InputError
from fastexp.datasets import ClipsDataset

CLIPS = [(f"s{speaker}", f"s{speaker}_{take}") for speaker in range(2) for take in range(5)]


def write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


@pytest.fixture
def root(tmp_path):
    (tmp_path / "my wavs").mkdir()
    for seed, (_, name) in enumerate(CLIPS):
        soundfile.write(tmp_path / f"my wavs/{name}.wav", np.random.default_rng(seed).normal(0, 0.1, 32_000), 16_000)
    return tmp_path


def kaldi(root, segments="1 2"):
    write(root / "data/all/wav.scp", (f"r_{name}\tmy wavs/{name}.wav" for _, name in CLIPS))
    write(root / "data/all/segments", (f"{name} r_{name} {segments}" for _, name in CLIPS))
    return write(root / "data/all/utt2spk", (f"{name} {speaker}" for speaker, name in CLIPS)).parent, {}


def nemo(root):
    rows = ({"audio_filepath": f"my wavs/{x}.wav", "offset": 1, "duration": 1, "label": y} for y, x in CLIPS)
    return write(root / "train.json", map(json.dumps, rows)), {}


def hugging_face(root):
    audio = [{"bytes": (root / f"my wavs/{name}.wav").read_bytes(), "path": None} for _, name in CLIPS]
    table = pa.table({"audio": audio, "label": [y for y, _ in CLIPS], "start_s": [1] * 10, "end_s": [2.0] * 10})
    (root / "hub/data").mkdir(parents=True)
    for k in range(2):
        pq.write_table(table[5 * k :][:5], root / f"hub/data/train-0000{k}-of-00002.parquet", row_group_size=2)
    return root / "hub", {}


def own_names(root):
    path = write(root / "dev.csv", ["fname,labels,start_s", *(f"{name},{speaker},1" for speaker, name in CLIPS)])
    return path, {"path_column": "fname", "label_column": "labels", "audio_path": root / "my wavs"}


@pytest.mark.parametrize("layout", [kaldi, lambda root: kaldi(root, "1.0 -1"), nemo, hugging_face, own_names])
def test_each_layout_gives_the_same_store(root, layout):
    plain = write(root / "plain.csv", ["path,label,start_s,end_s", *(f"my wavs/{x}.wav,{y},1,2" for y, x in CLIPS)])
    path, keys = layout(root)
    found = ClipsDataset(path, cache_dir=root / "cache", **keys).prepare()
    assert found.fingerprint == ClipsDataset(plain, cache_dir=root / "cache").prepare().fingerprint


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("wav.scp", "r_x touch ran |", "r_x is a command"),
        ("wav.scp", "r_s0_0 other.wav", "line 11: each line must have a key of its own"),
        ("segments", "x r_x 0 1", "x must have a recording of wav.scp"),
        ("segments", "x r_s0_0 1 0.5", "a start and an end"),
        ("utt2spk", "x s0", "utterances without audio: x"),
    ],
)
def test_faults_in_kaldis_files_are_named(root, monkeypatch, name, line, message):
    monkeypatch.chdir(root)
    folder, _ = kaldi(root)
    write(folder / name, [*(folder / name).read_text().splitlines(), line])
    with pytest.raises(InputError, match=message):
        ClipsDataset(folder, cache_dir=root / "cache").prepare()
    assert not (root / "ran").exists()


def test_prediction_reads_kaldis_folder_and_embedded_audio(cli, root):
    run, (folder, _), (hub, _) = cli.clips().succeeded(), kaldi(root), hugging_face(root)
    cli.run("predict", run.folder, folder, "--output", "a.npz").succeeded()
    cli.run("predict", run.folder, min(hub.glob("data/*")), "--output", "b.npz").succeeded()
    assert np.load("a.npz")["paths"].tolist() == [name for _, name in CLIPS]
    np.testing.assert_allclose(np.load("a.npz")["embeddings"][:5], np.load("b.npz")["embeddings"], atol=1e-5)


def test_speech_commands_noise_is_no_class(root):
    for folder, name in [*CLIPS[1:], ("_background_noise_", CLIPS[0][1])]:
        (root / "words" / folder).mkdir(parents=True, exist_ok=True)
        (root / f"my wavs/{name}.wav").rename(root / f"words/{folder}/{name}.wav")
    assert ClipsDataset(root / "words", cache_dir=root / "cache").info["classes"] == ["s0", "s1"]


@pytest.mark.parametrize(
    ("labels", "outcome"),
    [
        (["1", "2", "1.0", "2.0"], ["1", "2"]),
        (["caf\u00e9", "cafe\u0301", "True", "true"], ["caf\u00e9", "true"]),
        (["Dog", "dog", "cat", "cat"], "Dog and dog"),
        (["a|b", "a", "b", "b|a"], r"trusted_columns=\[label\]"),
    ],
)
def test_the_spellings_of_a_label_are_one_class_or_refused(root, labels, outcome):
    rows = (f"my wavs/{name}.wav,{labels[k % 4]}" for k, (_, name) in enumerate(CLIPS))
    (root / "t.csv").write_text("\n".join(["path,label", *rows]), "utf-8")
    data = ClipsDataset(root / "t.csv", cache_dir=root / "cache")
    if isinstance(outcome, list):
        assert data.info["classes"] == outcome
    else:
        with pytest.raises(InputError, match=outcome):
            data.prepare()


@pytest.mark.parametrize("cell", ["#REF!", "#N/A"])
def test_a_spreadsheets_error_is_no_span(root, cell):
    path = write(root / "t.csv", ["path,label,start_time", "my wavs/s0_0.wav,a,0.5", f"my wavs/s0_1.wav,a,{cell}"])
    with pytest.raises(InputError, match=f"line 3: start_time is '{cell}'"):
        ClipsDataset(path, cache_dir=root / "cache").prepare()
