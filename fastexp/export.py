"""Write a run's trained model as safetensors, or through its own `save_pretrained`, as transformers and PEFT have."""

import argparse
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from fastexp.predict import find_checkpoint
from fastexp.support.errors import InputError, listing
from fastexp.support.outputs import overwriting, refuse_url, replacing
from fastexp.support.terminal import command, log

WEIGHTS = ("adapter_config.json", "model*.safetensors", "model.safetensors.index.json")
"""A library would load a stale one of these in place of the new model."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="fastexp export", description=__doc__)
    parser.add_argument("run", metavar="RUN", help="a run's folder, or a checkpoint file")
    parser.add_argument("--output", type=Path, metavar="DIR", required=True)
    parser.add_argument("--overwrite", action="store_true", help="replace files that fastexp did not write")
    parser.add_argument("--checkpoint", choices=["best", "last"], default="best", help="default: best")
    parser.add_argument("--merge", action="store_true", help="write a PEFT model whole, with its adapters merged in")
    arguments = parser.parse_args()
    with command(), overwriting(arguments.overwrite, "--overwrite"):
        refuse_url("--output", arguments.output)
        checkpoint, output = find_checkpoint(arguments.run, arguments.checkpoint), arguments.output
        if output.exists() and not output.is_dir():
            raise InputError(f"--output must be a folder, but {output} is a file.")

        from fastexp.engine.prediction import export  # Mistakes above are answered without waiting for torch.

        output.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".export-", dir=output) as scratch:
            export(checkpoint, Path(scratch), merge=arguments.merge)
            names = sorted(str(path.relative_to(scratch)) for path in Path(scratch).rglob("*") if path.is_file())
            stale = sorted({path.name for pattern in WEIGHTS for path in output.glob(pattern)} - {*names})
            if stale:
                raise InputError(f"{output} holds another model, in {listing(stale, 3)}. Choose another folder.")
            with replacing(*(output / name for name in names)):
                for name in names:
                    (output / name).parent.mkdir(exist_ok=True)
                    shutil.move(Path(scratch, name), output / name)
        log.info(f"Wrote {listing(names)} to {output}")


if __name__ == "__main__":
    main()
