"""Score a finished run's model on other data, and print its metrics as JSON. The run is not changed."""

import argparse
from pathlib import Path

from fastexp.predict import find_checkpoint
from fastexp.runs.folder import RunFolder
from fastexp.support.errors import InputError, check_range
from fastexp.support.files import to_json
from fastexp.support.machine import check_device
from fastexp.support.terminal import command
from fastexp.support.urls import as_path


def main() -> None:
    parser = argparse.ArgumentParser(prog="fastexp evaluate", description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder")
    parser.add_argument(
        "words",
        nargs="*",
        default=[],
        metavar="DATA | KEY=VALUE",
        help="another dataset.path, or for dataset=torch a YAML file that names a Dataset; dataset's and task's keys",
    )
    parser.add_argument("--split", choices=["val", "test"], help="default: test if there is one")
    parser.add_argument("--checkpoint", choices=["best", "last"], default="best", help="default: best")
    parser.add_argument("--batch-size", type=int, metavar="N", help="the items in a batch")
    parser.add_argument("--device", default="auto", help="auto (the default), cpu, cuda, cuda:N or mps")
    arguments = parser.parse_intermixed_args()
    with command():
        check_range("--batch-size", arguments.batch_size, at_least=1)
        check_device("--device", arguments.device)
        run = RunFolder(arguments.run)
        if not run.config_file.is_file():
            raise InputError(f"{run.path} is not a run's folder, as it has no run.yaml.")
        checkpoint = find_checkpoint(run.path, arguments.checkpoint)
        overrides = [word for word in arguments.words if "=" in word and not Path(word).exists()]
        data = [as_path(word).absolute() for word in arguments.words if word not in overrides]
        if len(data) > 1 or not all(path.exists() for path in data):
            raise InputError(f"DATA must be one file or folder that exists, not {' and '.join(map(str, data))}.")

        from fastexp.engine.prediction import evaluate  # Mistakes above are answered without waiting for torch.

        options = {"split": arguments.split, "device": arguments.device, "batch_size": arguments.batch_size}
        print(to_json(evaluate(checkpoint, run.read_config(), next(iter(data), None), overrides, **options)))


if __name__ == "__main__":
    main()
