"""The public names, their methods and arguments, the commands and the config keys, a line each.

`python tests/released/interface.py > tests/released/interface.txt` lists them anew. Lines may be added, never removed.
"""

import inspect
import pkgutil
import re
from dataclasses import asdict
from functools import cached_property, partial
from importlib import import_module

import fastexp
from fastexp.config.options import CONF_DIR, built_in_options
from fastexp.config.schema import Config
from fastexp.support.config_keys import COMPONENTS, flatten


def arguments(value):
    """Those that may be given by position have their place, and all have their default."""
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return
    for place, parameter in enumerate(parameters):
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            shown = parameter.default.__name__ if inspect.isfunction(parameter.default) else repr(parameter.default)
            default = "" if parameter.default is parameter.empty else f"={shown}"
            yield f"{'' if parameter.kind is parameter.KEYWORD_ONLY else f'{place}: '}{parameter.name}{default}"


def members(owner):
    """The public methods and properties that fastexp gives a class. `self` does not count as an argument's place."""
    for base in inspect.getmro(owner) if inspect.isclass(owner) else ():
        for name, member in vars(base).items() if base.__module__.startswith("fastexp") else ():
            if not name.startswith("_") or name in ("__call__", "__len__", "__iter__", "__getitem__"):
                if inspect.isfunction(member) and member is inspect.getattr_static(owner, name):
                    yield name
                    yield from (f"{name}({argument})" for argument in arguments(partial(member, None)))
                elif isinstance(member, property | cached_property | staticmethod | classmethod):
                    yield name


def lines():
    for name in ["fastexp", *(f"fastexp.{found.name}" for found in pkgutil.iter_modules(fastexp.__path__))]:
        module = import_module(name)
        command = import_module(f"{name}.__main__") if name in ("fastexp.ab", "fastexp.runs") else module
        if hasattr(command, "main") and name != "fastexp.__main__":
            yield f"python -m {name}"
            source = "".join(map(inspect.getsource, [command, getattr(command, "add_model_arguments", command.main)]))
            flags = dict.fromkeys(re.findall(r'add_argument\(\s*"(--[\w-]+)"', source))
            yield from (f"python -m {name} {flag}" for flag in flags)
        for public in getattr(module, "__all__", []):
            yield f"{name}.{public}"
            yield from (f"{name}.{public}({argument})" for argument in arguments(getattr(module, public)))
            yield from (f"{name}.{public}.{member}" for member in dict.fromkeys(members(getattr(module, public))))
    yield from (f"key {key}" for key in flatten(asdict(Config())) if key not in COMPONENTS)
    for group in sorted(folder.name for folder in CONF_DIR.iterdir() if folder.is_dir()):
        for option, node in built_in_options(group).items():
            yield f"{group}={option}"
            keys = [] if group == "experiment" else flatten(node)
            yield from (f"{group}={option} key {key}" for key in keys if not key.endswith(("_target_", "defaults")))


if __name__ == "__main__":
    print(*lines(), sep="\n")
