"""Which imports a script makes before anything of its own happens. They are read from its text, and nothing is run."""

from __future__ import annotations

import ast
import os
import sys
from importlib.machinery import BuiltinImporter, FrozenImporter, PathFinder

from .frames import is_library

_PURE_CALLS = ("getLogger", "TypeVar")


class Prelude:
    def __init__(self, script: str, module: str) -> None:
        """Give one of the two. sys.path must be as the script will find it."""
        self.statements: list[str] = []
        self.end = ""  # the place of the first statement that could matter to a later import
        self.own = module.partition(".")[0]  # a package that is the user's, wherever it is installed
        self._read: dict[str, str] = {}  # the files, each with its package
        if module:
            self._enter(module, main=True)
        else:
            self._walk_file(script, "", main=True)

    def words(self) -> set[str]:
        """Whatever could name a variable, or a way to set one, in any of the user's files that the script imports."""
        words: set[str] = set()
        seen, waiting = set(), [*self._read.items()]
        while waiting:
            path, package = waiting.pop()
            if path in seen:
                continue
            seen.add(path)
            for node in (node for statement in _parse(path) or () for node in ast.walk(statement)):
                words.add(_word(node))
                for name in _imported(node, package):
                    if not self._is_library(name) and (found := self._find(name)):
                        waiting.append((found[0], name if found[1] is not None else name.rpartition(".")[0]))
        return words

    def _find(self, name: str) -> tuple[str, list[str] | None] | None:
        """The module's file, and its folders if it is a package."""
        parent = name.rpartition(".")[0]
        above = self._find(parent) if parent else ("", sys.path)
        if not above or not above[1]:
            return None
        spec = PathFinder.find_spec(name.rpartition(".")[2], above[1])
        if not spec:
            return None
        folders = spec.submodule_search_locations
        return spec.origin or "", None if folders is None else list(getattr(folders, "_path", folders))

    def _is_library(self, name: str) -> bool:
        top = name.partition(".")[0]
        if top == self.own:
            return False
        if BuiltinImporter.find_spec(top) or FrozenImporter.find_spec(top):
            return True
        path, folders = self._find(top) or ("", None)
        return is_library(path) if path else bool(folders) and all(map(is_library, folders or ()))

    def _enter(self, name: str, main: bool = False) -> bool:
        """Follow the import of one of the user's modules. False if nothing after it can be made early."""
        parent, found = name.rpartition(".")[0], self._find(name)
        if parent and not self._enter(parent):
            return False
        if not found:
            return False
        path, folders = found
        package = name if folders is not None else parent
        if path and not self._walk_file(path, package, main and folders is None):
            return False
        return not (main and folders is not None) or self._enter(f"{name}.__main__", main=True)

    def _walk_file(self, path: str, package: str, main: bool) -> bool:
        if path in self._read:
            return True
        self._read[path] = package
        if (body := _parse(path)) is None:
            return False
        for statement in body:
            if not self._passes(statement, package, main):
                self.end = self.end or f"{os.path.basename(path)}:{statement.lineno}"
                return False
        return True

    def _passes(self, statement: ast.stmt, package: str, main: bool) -> bool:
        if isinstance(statement, ast.Import):
            return all(self._import(alias.name, []) for alias in statement.names)
        if isinstance(statement, ast.ImportFrom):
            name = _absolute(statement, package)
            return name == "__future__" or self._import(name, [alias.name for alias in statement.names])
        if isinstance(statement, ast.If) and not statement.orelse:
            test = ast.dump(statement.test)
            only_as_script = "id='__name__'" in test and "'__main__'" in test and "ops=[Eq()]" in test
            is_name = isinstance(statement.test, (ast.Name, ast.Attribute))
            return (is_name and "'TYPE_CHECKING'" in test) or (only_as_script and "BoolOp" not in test and not main)
        return _is_inert(statement)

    def _import(self, name: str, members: list[str]) -> bool:
        if name and self._is_library(name):
            self.statements.append(f"from {name} import {', '.join(members)}" if members else f"import {name}")
            return True
        submodules = (f"{name}.{member}" for member in members if self._find(f"{name}.{member}"))
        return bool(name) and self._enter(name) and all(map(self._enter, submodules))


def _parse(path: str) -> list[ast.stmt] | None:
    try:
        with open(path, "rb") as file:
            return ast.parse(file.read()).body
    except (OSError, SyntaxError, ValueError):
        return None


def _absolute(statement: ast.ImportFrom, package: str) -> str:
    base = package.split(".")[: package.count(".") + 2 - statement.level] if statement.level else []
    return ".".join([*base, *filter(None, [statement.module])])


def _imported(node: ast.AST, package: str) -> list[str]:
    """The modules that it may import, with the packages above them."""
    names = [alias.name for alias in node.names] if isinstance(node, (ast.Import, ast.ImportFrom)) else []
    if isinstance(node, ast.ImportFrom):
        names = [f"{_absolute(node, package)}.{name}" for name in names]
    return [name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1) if name[0] != "."]


def _word(node: ast.AST) -> str:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    if isinstance(node, ast.Subscript) and _name(node.value) == "environ" and isinstance(node.ctx, ast.Store):
        return "" if isinstance(node.slice, ast.Constant) else "environ[]"
    if isinstance(node, ast.Attribute) and _name(node.value) == "environ":
        return f"environ.{node.attr}"
    return _name(node)


def _is_inert(statement: ast.stmt) -> bool:
    """It only binds names in its own module, so it makes no difference whether it runs before or after an import."""
    evaluated: list[ast.AST | None]
    if isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef)):
        evaluated = [statement.args, statement.returns]
        if not all(map(_is_plain_decorator, statement.decorator_list)):
            return False
    elif isinstance(statement, ast.ClassDef):
        evaluated = [*statement.bases, *statement.keywords]
        if not all(map(_is_plain_decorator, statement.decorator_list)) or not all(map(_is_inert, statement.body)):
            return False
    elif isinstance(statement, (ast.Assign, ast.AnnAssign)):
        evaluated = [statement]
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        if not all(isinstance(target, ast.Name) for target in targets):
            return False
    else:
        return isinstance(statement, ast.Pass) or (
            isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        )
    nodes = (node for part in evaluated if part for node in ast.walk(part))
    # What it reads must not be something that an import may change.
    return not any(
        (isinstance(node, ast.Call) and _name(node.func) not in _PURE_CALLS) or _name(node) in ("environ", "modules")
        for node in nodes
    )


def _is_plain_decorator(node: ast.AST) -> bool:
    return _name(node) in ("dataclass", "property", "staticmethod", "classmethod")


def _name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
