"""Whether an exception that is being handled will be raised again, and whether anything can then catch it.

This is read from the source. Whatever cannot be read, or is in doubt, counts as able to catch it.
"""

from __future__ import annotations

import ast
import builtins
import os
from typing import TYPE_CHECKING, Any, Literal

from . import frames

if TYPE_CHECKING:
    from types import FrameType

_EXITS = ("exit", "_exit", "quit")
_ESCAPES = ("exec", "_exit", "exit")  # from a `finally`, these end the process in their own way


def state(error: BaseException, main: FrameType, started: float) -> Literal["crashed", "unwinding", "handling"]:
    """`started` is when the process began. A file that is newer may not hold the code that runs."""
    running = frames.chain(main)
    handler = error.__traceback__.tb_frame if error.__traceback__ else None
    if handler is None or handler not in running:
        return "handling"
    position = running.index(handler)
    blocks = _enclosing(handler, started)
    if blocks is None:
        return "handling"
    while blocks and blocks[-1][1] == "body":
        blocks.pop()  # blocks that were entered inside the handler
    if not blocks:
        return "handling"
    node, part = blocks.pop()
    if part == "exit":
        if not _exit_passes_on(running[position + 1 :], started):
            return "unwinding"
    elif _escapes(node.finalbody, _ESCAPES) or (part != "finally" and not _fails(part.body)):
        return "handling"
    elif part != "finally" and not _reraises(part.body):
        return "unwinding"
    for frame in reversed(running[: position + 1]):
        outer = blocks if frame is handler else _enclosing(frame, started)
        if frame.f_code.co_filename.endswith(("contextlib.py", "runpy.py", "runpy>")):
            continue
        if outer is None or any(_may_catch(node, part, error, frame) for node, part in outer):
            return "unwinding"
    return "crashed"


def _parse(frame: FrameType, started: float) -> ast.AST | None:
    path = frame.f_code.co_filename
    try:
        if os.stat(path).st_mtime > started:
            return None
        with open(path, "rb") as file:
            return ast.parse(file.read())
    except (OSError, SyntaxError, ValueError):
        return None


def _spans(nodes: list[Any], line: int) -> bool:
    return bool(nodes) and bool(nodes[0].lineno <= line <= nodes[-1].end_lineno)


def _enclosing(frame: FrameType, started: float) -> list[tuple[Any, Any]] | None:
    """The `try` and `with` statements around the frame's line, outermost first, each with the part that holds it."""
    node, line = _parse(frame, started), frame.f_lineno
    if node is None:
        return None
    found: list[tuple[Any, Any]] = []
    while inner := [child for child in ast.iter_child_nodes(node) if _holds(child, line)]:
        node = inner[0]
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)) and _spans(node.body, line):
            found.clear()
        elif isinstance(node, (ast.With, ast.AsyncWith)):
            found.append((node, "body" if node.lineno < line and _spans(node.body, line) else "exit"))
        elif hasattr(node, "handlers"):
            clause = next((clause for clause in node.handlers if _spans([clause], line)), None)
            found.append((node, "finally" if _spans(node.finalbody, line) else clause or "body"))  # type: ignore[attr-defined]
    return found


def _holds(node: ast.AST, line: int) -> bool:
    return isinstance(node, (ast.stmt, ast.ExceptHandler)) and _spans([node], line)


def _called(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return str(getattr(function, "attr", None) or getattr(function, "id", ""))


def _escapes(body: list[Any], calls: tuple[str, ...] = ()) -> bool:
    nodes = [node for statement in body for node in ast.walk(statement)]
    return any(isinstance(n, (ast.Return, ast.Break, ast.Continue)) or _called(n).startswith(calls) for n in nodes)


def _fails(body: list[Any]) -> bool:
    """Whether an `except` clause always ends by raising, or by exiting with a constant status other than 0."""
    last = body[-1]
    if isinstance(last, ast.Raise):
        return not _escapes(body, _ESCAPES) and (last.exc is None or not _is_system_exit(last.exc))
    call = getattr(last, "value", None)
    if not isinstance(call, ast.Call) or _called(call) not in _EXITS:
        return False
    return not _escapes(body[:-1], _ESCAPES) and bool(call.args and getattr(call.args[0], "value", 0))


def _is_system_exit(raised: ast.expr) -> bool:
    return "SystemExit" in (_called(raised), getattr(raised, "id", ""))


def _exit_passes_on(inner: list[FrameType], started: float) -> bool:
    """Whether the `__exit__` that is running cannot return a true value."""
    tree = _parse(inner[0], started) if inner else None
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.FunctionDef) and node.name == "__exit__" and _spans([node], inner[0].f_lineno):
            returned = [n.value for n in ast.walk(node) if isinstance(n, ast.Return) and n.value is not None]
            return all(isinstance(value, ast.Constant) and not value.value for value in returned)
    return False


def _may_catch(node: Any, part: Any, error: BaseException, frame: FrameType) -> bool:
    if not hasattr(node, "handlers"):
        # The `with` that is leaving through a generator's `finally` has been judged there.
        return bool(part == "body")
    if _escapes(node.finalbody, _ESCAPES):
        return True
    return part == "body" and any(_matches(c.type, error, frame) and not _reraises(c.body) for c in node.handlers)


def _reraises(body: list[Any]) -> bool:
    """Another exception in its place might be caught further out."""
    return _fails(body) and getattr(body[-1], "exc", None) is None


def _matches(kinds: ast.expr | None, error: BaseException, frame: FrameType) -> bool:
    if isinstance(kinds, ast.Tuple):
        return any(_matches(kind, error, frame) for kind in kinds.elts)
    known = isinstance(kinds, ast.Name) and frame.f_globals.get(kinds.id, getattr(builtins, kinds.id, None))
    return not isinstance(known, type) or isinstance(error, known)
