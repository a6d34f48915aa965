"""The `fastexp` command, which runs any of the others."""

import os
import sys
from importlib import import_module
from pathlib import Path

from fastexp.support.errors import suggest

COMMANDS = {
    "train": "train once, or with -m run a sweep that ends with verdicts",
    "ablate": "show what each optimized component buys alone",
    "profile": "say why a training script is slow or big",
    "ab": "compare two training scripts, or two git revisions of one",
    "compare": "judge finished runs, and write their report",
    "runs": "list past runs",
    "predict": "run a trained model on new input",
    "evaluate": "score a trained model on other data",
    "export": "write a trained model as safetensors, or in its own library's format",
    "distil": "have a translation run translate its training set",
    "prepare": "only build a dataset's store",
    "stores": "list, verify or remove what the cache holds",
}
HYDRAS_COMMANDS = ("train", "ablate", "prepare")
COMPLETION_FLAGS = ("-sc", "--shell-completion")
HELP = """usage: fastexp COMMAND [ARGUMENTS]

{commands}

fastexp COMMAND --help describes a command. For tab completion: eval "$(fastexp -sc install=bash)\""""


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(HELP.format(commands="\n".join(f"  {command:9}{about}" for command, about in COMMANDS.items())))
    elif name in COMPLETION_FLAGS:
        _complete(arguments)
    elif name in COMMANDS:
        _run(name, arguments)
    else:
        print(f"Error: there is no command {name}.{suggest(name, COMMANDS)} See fastexp --help.", file=sys.stderr)
        sys.exit(2)


def _run(name: str, arguments: list[str]) -> None:
    sys.path.insert(0, str(Path.cwd()))  # As `python -m` does, so that a config may name the user's own modules.
    sys.argv = ["fastexp" if set(arguments) & set(COMPLETION_FLAGS) else name, *arguments]
    import_module(f"fastexp.{name}.__main__" if name in ("ab", "runs") else f"fastexp.{name}").main()


def _complete(arguments: list[str]) -> None:
    """Complete a command's name, and leave the rest to Hydra, which takes the line's first word for the program."""
    if arguments and arguments[0].startswith("query="):
        line = os.environ.get("COMP_LINE", "").lstrip().partition(" ")[2].lstrip()
        name, space, _ = line.partition(" ")
        if not space:
            print(*(command for command in COMMANDS if command.startswith(name)), sep="\n")
        if not space or name not in HYDRAS_COMMANDS:
            return
        os.environ["COMP_LINE"] = line
    _run("train", ["-sc", *arguments])


if __name__ == "__main__":
    main()
