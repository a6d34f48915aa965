"""Have a finished translation run translate its own training set. If it is stopped, the same command goes on."""

import argparse
from pathlib import Path

from fastexp.predict import add_model_arguments, checked_checkpoint
from fastexp.runs.folder import RunFolder
from fastexp.support.errors import InputError
from fastexp.support.files import digest_file, digest_json
from fastexp.support.outputs import overwriting, replacing
from fastexp.support.terminal import command
from fastexp.support.urls import is_same_file


def main() -> None:
    parser = argparse.ArgumentParser(prog="fastexp distil", description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN", help="the teacher's run folder")
    add_model_arguments(parser)
    parser.add_argument("--data", type=Path, metavar="PATH", help="in place of the run's dataset.path")
    arguments = parser.parse_intermixed_args()
    with command(), overwriting(arguments.overwrite, "--overwrite"):
        if not (run := RunFolder(arguments.run)).config_file.is_file():
            raise InputError(f"{run.path} is not a run's folder, as it has no run.yaml.")
        _distil(run, checked_checkpoint(arguments), arguments)


def _distil(run: RunFolder, checkpoint: Path, arguments: argparse.Namespace) -> None:
    from fastexp.config.component import Component
    from fastexp.datasets import TranslationDataset, TranslationTask
    from fastexp.datasets.translation.distilling import distil
    from fastexp.engine.device import Device
    from fastexp.engine.prediction import load_task

    teacher, config = load_task(checkpoint, Device.named(arguments.device), arguments.overrides), run.read_config()
    if not isinstance(teacher, TranslationTask):
        raise InputError(f"{run.path} is not a run of dataset=translation.")
    if (status := run.read_result()["status"]) != "finished":
        raise InputError(f"The run in {run.path} is {status}. Finish it with resume={run.path}")
    node = config["dataset"] | ({"path": str(arguments.data), "store": None} if arguments.data else {})
    dataset = Component("dataset", node).given({"cache_dir": config["cache_dir"]}).build()
    assert isinstance(dataset, TranslationDataset)
    sources, output = dataset.training_sources(), arguments.output
    if output.is_dir() or any(is_same_file(output, file) for file in dataset.raw_files.by_role.values()):
        raise InputError(
            f"--output {output} is a folder, or a file of the corpus or the vocabulary. Choose a new file."
        )
    identity = digest_json([digest_file(checkpoint), arguments.overrides])
    with replacing(output):
        distil(teacher, identity, *sources, output, arguments.batch_size)


if __name__ == "__main__":
    main()
