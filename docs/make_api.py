"""Write docs/api.md from the docstrings of the public names: python docs/make_api.py"""

import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

import fastexp

PAGE = Path(__file__).with_name("api.md")
OPENING = """# API reference

`python docs/make_api.py` writes this page from the docstrings. Only the names listed here are public."""
WIDTH = 100


def public_modules() -> list[ModuleType]:
    """Those with an `__all__`."""
    names = ["fastexp", *(f"fastexp.{found.name}" for found in pkgutil.iter_modules(fastexp.__path__))]
    return [module for module in map(import_module, names) if hasattr(module, "__all__")]


def methods(owner: type) -> dict[str, Any]:
    """The documented public methods and properties that a class defines, or inherits from a private base."""
    public = {id(getattr(module, name)) for module in public_modules() for name in module.__all__}
    bases = [base for base in owner.__mro__[1:] if base.__module__.startswith("fastexp") and id(base) not in public]
    members = {
        name: getattr(member, "__func__", member)  # The function behind a class method
        for base in (*reversed(bases), owner)
        for name, member in vars(base).items()
    }
    return {
        name: member
        for name, member in members.items()
        if (not name.startswith("_") or name in ("__call__", "__len__", "__iter__"))
        and (inspect.isfunction(member) or inspect.isdatadescriptor(member) or hasattr(member, "func"))
        and type(member).__name__ != "_tuplegetter"
        and member.__doc__
    }


def signature(name: str, value: Any) -> str:
    """Without annotations: the docstrings give types and shapes in words."""
    if not inspect.isfunction(value) and not inspect.isclass(value):
        return name
    if inspect.isclass(value) and (getattr(value, "_is_protocol", False) or issubclass(value, Exception)):
        return name
    if inspect.isclass(value) and value.__init__ is nn.Module.__init__:
        return f"{name}()"
    parameters = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(value).parameters.values()
        if p.name not in ("self", "cls")
    ]
    return re.sub(r"<function (\w+) at \w+>", r"\1", f"{name}{inspect.Signature(parameters)}")


def markdown(docstring: str) -> str:
    """Google's sections become lists."""
    lines: list[str] = []
    for line in inspect.cleandoc(docstring).splitlines():
        if re.fullmatch(r"[A-Z][a-z ]+:", line):
            lines += [f"*{line}*", ""]
        elif entry := re.fullmatch(r" {4}((?:\*{0,2}\w+(?:\(.*?\))?, )*\*{0,2}\w+(?:\(.*?\))?): (.*)", line):
            lines.append(f"- `{entry[1]}`: {entry[2]}")
        else:
            lines.append(f"  {line.strip()}" if line.startswith("        ") else line.strip())
    return "\n".join(lines)


def entry(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}"
    if not inspect.isfunction(value) and not inspect.isclass(value):
        yield f"`{name} = {value!r}`".replace("typing.", "")
        return
    if (call := signature(name, value)) != name:
        yield f"```python\n{textwrap.fill(call, WIDTH, subsequent_indent='    ')}\n```"
    yield markdown(value.__doc__ or "")
    for method, member in methods(value).items() if inspect.isclass(value) else ():
        yield f"**`{name}.{signature(method, member)}`**"
        yield markdown(member.__doc__)


def page() -> str:
    blocks = [OPENING, " · ".join(f"[{m.__name__}](#{m.__name__.replace('.', '')})" for m in public_modules())]
    for module in public_modules():
        blocks += [f"## {module.__name__}", markdown(module.__doc__ or "")]
        blocks += [block for name in module.__all__ for block in entry(name, getattr(module, name))]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
