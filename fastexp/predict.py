"""Run a trained model on raw input. Only the run's checkpoint is needed: not its data, and not the cache."""

import argparse
from pathlib import Path

from fastexp.config.model_arguments import add_model_arguments, checked_checkpoint
from fastexp.support.errors import InputError
from fastexp.support.outputs import overwriting, replacing
from fastexp.support.terminal import command


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fastexp.predict", description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder, or a checkpoint file")
    parser.add_argument(
        "input",
        type=Path,
        metavar="INPUT",
        help="raw input of the run's kind: text, click logs, audio, or for dataset=torch, arrays or YAML",
    )
    add_model_arguments(parser)
    arguments = parser.parse_intermixed_args()
    with command(), overwriting(arguments.overwrite, "--overwrite"):
        checkpoint, source, output = checked_checkpoint(arguments), arguments.input, arguments.output
        if not source.exists():
            raise InputError(f"The input {source} does not exist.")
        if output.is_file() and output.samefile(source):
            raise InputError(f"--output {output} would overwrite the input. Choose another path.")

        with replacing(output):  # Here, so that the rule also holds for a task of the user's.
            from fastexp.engine.prediction import predict  # Mistakes above are answered without waiting for torch.

            predict(checkpoint, source, output, arguments.overrides, arguments.device, arguments.batch_size)


if __name__ == "__main__":
    main()
