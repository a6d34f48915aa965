"""Run a trained model on raw input. Only the run's checkpoint is needed: not its data, and not the cache."""

import argparse
from pathlib import Path

from fastexp.run_folder import RunFolder
from fastexp.support.errors import InputError, check_range
from fastexp.support.machine import check_device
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
    parser.add_argument("overrides", nargs="*", default=[], metavar="task.KEY=VALUE", help="such as decoding settings")
    parser.add_argument("--output", type=Path, metavar="PATH", required=True)
    parser.add_argument("--checkpoint", choices=["best", "last"], default="best", help="default: best")
    parser.add_argument("--batch-size", type=int, metavar="N", help="the most items that the model gets at once")
    parser.add_argument("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")
    arguments = parser.parse_intermixed_args()
    with command():
        check_range("--batch-size", arguments.batch_size, at_least=1)
        check_device("--device", arguments.device)
        run, source, output = arguments.run, arguments.input, arguments.output
        checkpoint = run if run.is_file() else RunFolder(run).checkpoint_file(arguments.checkpoint)
        if not checkpoint.is_file():
            raise InputError(f"There is no {checkpoint}. RUN is the folder of one run, such as a job of a sweep.")
        if not source.exists():
            raise InputError(f"The input {source} does not exist.")
        if output.is_file() and any(output.samefile(file) for file in (source, checkpoint, *RunFolder(run).files)):
            raise InputError(f"--output {output} would overwrite the input or a file of the run. Choose another path.")

        from fastexp.engine.prediction import predict  # Mistakes above are answered without waiting for torch.

        predict(checkpoint, source, output, arguments.overrides, arguments.device, arguments.batch_size)


if __name__ == "__main__":
    main()
