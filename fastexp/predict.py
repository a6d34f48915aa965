"""Run a trained model on raw input. Only the run's checkpoint is needed: not its data, and not the cache."""

import argparse
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Literal

from fastexp.runs.folder import RunFolder
from fastexp.runs.mirror import local_checkpoint
from fastexp.support.errors import InputError, check_range
from fastexp.support.machine import check_device, default_cache_dir
from fastexp.support.outputs import overwriting, refuse_url, replacing
from fastexp.support.terminal import command
from fastexp.support.urls import as_path, is_same_file

# The arguments of the commands that run a trained model.


def add_model_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", default=[], metavar="task.KEY=VALUE", help="such as decoding settings")
    parser.add_argument("--output", type=Path, metavar="PATH", required=True)
    parser.add_argument("--overwrite", action="store_true", help="replace files that fastexp did not write")
    parser.add_argument("--checkpoint", choices=["best", "last"], default="best", help="default: best")
    parser.add_argument("--batch-size", type=int, metavar="N", help="the most items that the model gets at once")
    parser.add_argument("--device", default="auto", help="auto (the default), cpu, cuda, cuda:N or mps")


def find_checkpoint(run: str | Path, which: Literal["best", "last"]) -> Path:
    checkpoint = local_checkpoint(run, which, default_cache_dir())
    if not checkpoint.is_file():
        raise InputError(f"There is no {checkpoint}. RUN is the folder of one run, such as a job of a sweep.")
    return checkpoint


def checked_checkpoint(arguments: Namespace) -> Path:
    """Check those arguments and `run`, and return the checkpoint that they name."""
    check_range("--batch-size", arguments.batch_size, at_least=1)
    check_device("--device", arguments.device)
    run, output = arguments.run, arguments.output
    refuse_url("--output", output)
    checkpoint = find_checkpoint(run, arguments.checkpoint)
    if output.is_file() and any(output.samefile(file) for file in (checkpoint, *RunFolder(Path(run)).files)):
        raise InputError(f"--output {output} would overwrite a file of the run. Choose another path.")
    return checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(prog="fastexp predict", description=__doc__)
    parser.add_argument("run", metavar="RUN", help="a run's folder, or a checkpoint file")
    parser.add_argument(
        "input",
        metavar="INPUT",
        help="raw input of the run's kind: text, click logs, audio, or for dataset=torch, arrays or YAML",
    )
    add_model_arguments(parser)
    arguments = parser.parse_intermixed_args()
    with command(), overwriting(arguments.overwrite, "--overwrite"):
        checkpoint, source, output = checked_checkpoint(arguments), as_path(arguments.input), arguments.output
        if not source.exists() and "{" not in source.name:  # Braces stand for several tar shards.
            raise InputError(f"The input {source} does not exist.")
        if output.is_file() and is_same_file(output, source):
            raise InputError(f"--output {output} would overwrite the input. Choose another path.")

        with replacing(output):  # Here, so that the rule also holds for a task of the user's.
            from fastexp.engine.prediction import predict  # Mistakes above are answered without waiting for torch.

            predict(checkpoint, source, output, arguments.overrides, arguments.device, arguments.batch_size)


if __name__ == "__main__":
    main()
