"""What the text of a program says about a frame: its loop, the statements that feed it, and its class."""

import ast
import linecache
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from fastexp.profiling.stacks import Frame

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
LOOPS = (ast.For, ast.While)
ADDING = ("append", "appendleft", "extend", "add", "insert", "update", "setdefault")


def text(frame: Frame) -> str:
    return linecache.getline(frame.file, frame.line).strip()


def lines(node: Any) -> range:
    return range(node.lineno, node.end_lineno + 1)


@cache
def _tree(file: str) -> ast.Module:
    with suppress(SyntaxError, ValueError):  # A newer Python's, perhaps.
        return ast.parse("".join(linecache.getlines(file)))
    return ast.Module([], [])


def _children(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        elif isinstance(child, ast.ExceptHandler | ast.match_case):
            yield from _children(child)


@cache
def _around(frame: Frame) -> list[Any]:
    """Return the file and the statements that hold the line, from the outermost."""
    found: list[Any] = [_tree(frame.file)]
    while inner := [child for child in _children(found[-1]) if frame.line in lines(child)]:
        found.append(inner[0])
    return found


def _in_function(frame: Frame) -> list[Any]:
    around = _around(frame)
    return around[max((k for k, node in enumerate(around) if isinstance(node, SCOPES)), default=0) :]


def owner(frame: Frame) -> ast.ClassDef | None:
    return next((node for node in reversed(_around(frame)) if isinstance(node, ast.ClassDef)), None)


def is_in_module_class(frame: Frame) -> bool:
    cls = owner(frame)
    return cls is not None and any(getattr(node, "name", "") == "forward" for node in cls.body)


def outer_loop(frame: Frame) -> range:
    """Return the lines of the outermost loop around the line, in its function."""
    return next((lines(node) for node in _in_function(frame) if isinstance(node, LOOPS)), range(0))


def block_without(frame: Frame, line: int) -> range:
    """Return the lines of the largest statement that holds this line and not that one."""
    spans = (lines(node) for node in _in_function(frame)[1:])
    return next((span for span in spans if line not in span), range(frame.line, frame.line + 1))


def _header(statement: Any) -> list[Any]:
    """Return a statement's own parts, without its body."""
    if isinstance(statement, ast.For):
        return [statement.target, statement.iter]
    return [] if next(_children(statement), None) else [statement]


def _names(parts: list[Any], context: type) -> set[str]:
    nodes = (node for part in parts for node in ast.walk(part))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, context)} - {"self"}


def _filled(statement: Any) -> list[Any]:
    """Return the expressions that a statement adds to in place."""
    if isinstance(statement, ast.AugAssign):
        return [statement.target]
    if isinstance(statement, ast.Assign):
        read = {ast.unparse(node) for node in ast.walk(statement.value) if isinstance(node, ast.Name | ast.Attribute)}
        return [x for x in statement.targets if isinstance(x, ast.Subscript) or ast.unparse(x) in read]
    call = statement.value if isinstance(statement, ast.Expr) else None
    is_adding = isinstance(call, ast.Call) and getattr(call.func, "attr", "") in ADDING
    return [call.func.value] if is_adding else []  # type: ignore[union-attr]


def _statements(scope: ast.AST) -> Iterator[ast.stmt]:
    for child in _children(scope):
        if not isinstance(child, SCOPES):
            yield child
            yield from _statements(child)


@cache
def feeding(frame: Frame) -> set[int]:
    """Return the lines of the frame's function from which the arguments of the call on its line come."""
    scope, *inner = _in_function(frame)
    if not inner:
        return set()
    calls = [node for part in _header(inner[-1]) for node in ast.walk(part) if isinstance(node, ast.Call)]
    callees = _names([call.func for call in calls if call.args and isinstance(call.func, ast.Name)], ast.Load)
    wanted = _names([x for call in calls for x in (*call.args, *call.keywords)], ast.Load) - callees
    results = _names(_header(inner[-1]), ast.Store) - wanted
    others, found = [x for x in _statements(scope) if x is not inner[-1]], set[int]()
    while True:
        sources = [x for x in others if wanted & (_names(_header(x), ast.Store) | _names(_filled(x), ast.Load))]
        if not sources:
            return found
        others = [x for x in others if x not in sources]
        for parts in map(_header, sources):
            if not results & _names(parts, ast.Load):  # Such as a state that is carried to the next step.
                wanted |= _names(parts, ast.Load)
                found.update(line for part in parts for line in lines(part))


def adding_to(name: str, file: str) -> list[Frame]:
    """Return the lines of a file that add to a variable or an attribute."""
    found = []
    for statement in ast.walk(_tree(file)):
        for target in _filled(statement):
            while isinstance(target, ast.Subscript | ast.Call):  # As in history["loss"], or history.setdefault(…).
                target = target.value if isinstance(target, ast.Subscript) else getattr(target.func, "value", None)
            if name in (getattr(target, "id", None), getattr(target, "attr", None)):
                found.append(Frame(file, lines(statement)[0], ""))
    return sorted(found)
