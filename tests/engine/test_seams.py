"""What the engine assumes of a dataset that it does not know, and how much of it a batch has to cross."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import toy

import fastexp.engine
from fastexp.engine import checkpoints
from fastexp.engine.trainer import Trainer
from fastexp.jobs.command_line import _is_local
from fastexp.runs.folder import RunFolder


class WithVocabulary(toy.Dataset):
    def __init__(self, impl, vocab_path=None, drop_path=0.0, extra=None, **keys):
        super().__init__(impl, **keys)
        arrays = {"names": np.array([["cat", "dög"]]), "objects": np.array([[1], "two", None], object)}
        self.info |= {"path": {"path": Path("x")}, "arrays": arrays, None: {}}[extra]


@pytest.fixture
def own(cli, monkeypatch):
    monkeypatch.setattr(toy, "WithVocabulary", WithVocabulary, raising=False)
    return lambda *arguments: cli.toy("dataset._target_=toy.WithVocabulary", *arguments)


def test_any_path_key_of_a_dataset_is_a_path(cli, own):
    Path("v1.txt").write_text("a b")
    shutil.copy("v1.txt", "v2.txt")
    first = own("+dataset.vocab_path=v1.txt", "+dataset.drop_path=0.1", "impl=reference").succeeded()
    saved = RunFolder(first.folder).read_config()["dataset"]
    assert (saved["vocab_path"], saved["drop_path"]) == (str(Path("v1.txt").resolve()), 0.1)

    second = own("+dataset.vocab_path=v2.txt", "+dataset.drop_path=0.1").succeeded()
    assert "unsettled" in cli.run("compare", first.folder, second.folder).out  # And not incomparable.
    cli.run("train", f"resume={first.folder}", "dataset.vocab_path=v2.txt", "trainer.max_steps=99").succeeded()
    cli.run("train", f"resume={first.folder}", "dataset.drop_path=0.2").refused("dataset.drop_path was 0.1")


def test_checkpoints_keep_arrays_of_strings_and_objects(own):
    info = checkpoints.load(own("+dataset.extra=arrays").succeeded().folder / "checkpoints/best.pt")["info"]
    assert (info["names"].dtype, info["names"].tolist()) == (np.dtype("U3"), [["cat", "dög"]])
    assert (info["objects"].dtype, info["objects"].tolist()) == (object, [[1], "two", None])


def test_info_that_no_checkpoint_can_hold_is_named_before_training(own):
    assert own("+dataset.extra=path").refused("cannot hold the dataset's info['path']").result()["steps"] == 0


def test_state_that_no_checkpoint_can_hold_stops_the_first_step(cli, monkeypatch):
    monkeypatch.syspath_prepend(cli.folder)
    monkeypatch.setattr("toy.Model.get_extra_state", lambda self: Path("odd"))
    assert cli.toy().refused("cannot hold the task's state_dict['model._extra_state']").result()["steps"] == 1


def test_an_unknown_key_of_a_module_without_a_constructor_is_named(cli):
    cli.train("dataset=criteo", "+loss.weight=2").refused("Unknown key loss.weight")


@pytest.mark.parametrize(
    ("launcher", "is_local"),
    [("a.BasicLauncher", True), ("a.JoblibLauncher", True), ("a.SlurmLauncher", False), ("a.RayAWSLauncher", False)],
)
def test_only_known_launchers_count_as_local(launcher, is_local):
    assert _is_local(SimpleNamespace(launcher=SimpleNamespace(_target_=launcher))) == is_local


def test_a_batch_crosses_at_most_seven_files_of_the_engine(cli, monkeypatch):
    engine, crossed, fit = Path(fastexp.engine.__file__).parent, set(), Trainer.fit

    def watched(trainer, batches, n_steps):
        def second_is_traced():
            yield next(batches)
            sys.setprofile(lambda frame, *_: crossed.add(Path(frame.f_code.co_filename)))
            yield next(batches)
            sys.setprofile(None)

        fit(trainer, second_is_traced(), n_steps)

    monkeypatch.setattr(Trainer, "fit", watched)
    cli.nat("trainer.validate_every=100", "trainer.device=cpu").succeeded()
    files = {file.relative_to(engine).as_posix() for file in crossed if file.is_relative_to(engine)}
    assert {"trainer.py", "data.py", "step.py"} <= files
    assert len(files) <= 7, files
