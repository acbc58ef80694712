"""The snapshot of workdir that `sync: true` ships. It is copied at submit, so later edits reach no attempt."""

import hashlib
import os
import re
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from orch.model.launch import Launch
from orch.model.spec import JobSpec
from orch.model.text import InputError, decode, quote, size
from orch_agent.protocol.messages import SyncFile

from .home import Home

MAX_FILES = 50_000

Rules = list[tuple[str, GitIgnoreSpec]]  # each with the folder that it governs, outermost first


def with_snapshot(launch: Launch, home: Home) -> Launch:
    spec = launch.spec
    root = os.path.expanduser(spec.workdir)
    found = scan(spec, home.path)
    script = os.path.normpath(os.path.relpath(os.path.join(root, spec.script), root)) if spec.script else ""
    if script and any(name in (script, script.partition("/")[0]) for name, _ in found):
        launch = replace(launch, spec=spec.model_copy(update={"script": "./" * script.startswith("-") + script}))
    elif script and not os.path.isabs(spec.script or ""):
        raise InputError(f"sync: the script {script} is missing from {root} or ignored by .gitignore; add it")
    folder = home.job(launch.id)
    try:
        home.create()
        folder.path.mkdir(mode=0o700)
        return replace(launch, files=take(root, found, folder.path / "snapshot"))
    except BaseException as error:
        folder.remove()
        if isinstance(error, OSError):
            raise InputError(f"sync: cannot store the snapshot in {home.jobs}: {error.strerror}") from None
        raise


def scan(spec: JobSpec, own_home: Path) -> list[tuple[str, os.stat_result]]:
    root, limit, included = os.path.expanduser(spec.workdir), spec.sync_limit, _Included(spec)
    found, sizes = [], Counter[str]()
    try:
        for path, status in _walk(root, _inherited_rules(root), str(own_home), included):
            name = os.path.relpath(path, root)
            found.append((name, status))
            sizes[name.partition("/")[0]] += status.st_size if stat.S_ISREG(status.st_mode) else 0
            if len(found) > MAX_FILES:
                raise InputError(f"sync: {root} has more than {MAX_FILES:,} files; list what is not code in .gitignore")
    except OSError as error:
        raise InputError(f"sync: {error.filename}: {error.strerror}; fix that, or list it in .gitignore") from None
    if unused := included.unused(name + "/" * stat.S_ISDIR(status.st_mode) for name, status in found):
        raise InputError(f"sync_include: {quote(unused)} matches nothing in {root}; correct or remove it")
    if sizes.total() > limit:
        largest = ", ".join(f"{name} ({size(amount)})" for name, amount in sizes.most_common(3))
        raise InputError(
            f"sync: {root} is too large: {size(sizes.total())}, over the limit of {size(limit)}. "
            f"Most of it is {largest}; list data in .gitignore, or raise sync_limit"
        )
    return found


def take(root: str, found: list[tuple[str, os.stat_result]], target: Path) -> list[SyncFile]:
    """Copy the contents into `target` by digest."""
    files = []
    try:
        target.mkdir(mode=0o700, parents=True)
        for name, status in found:
            path = os.path.join(root, name)
            if not stat.S_ISREG(status.st_mode):
                files.append(SyncFile(name, "", 0, 0, os.readlink(path) if stat.S_ISLNK(status.st_mode) else ""))
                continue
            digest, part = hashlib.sha256(), target / "part"
            with open(path, "rb") as source, open(os.open(part, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as copy:
                while data := source.read(1 << 20):
                    digest.update(data)
                    copy.write(data)
                files.append(SyncFile(name, digest.hexdigest(), copy.tell(), stat.S_IMODE(status.st_mode) & 0o777, ""))
            part.replace(target / digest.hexdigest())
    except OSError as error:
        raise InputError(f"sync: the snapshot could not be taken: {error}; nothing was started") from None
    return files


def _rules_in(folder: str, name: str = ".gitignore") -> Rules:
    try:
        lines = decode(Path(folder, name).read_bytes(), os.path.join(folder, name)).split("\n")
    except (FileNotFoundError, NotADirectoryError):
        return []
    valid: list[Any] = []
    for line in lines:
        try:
            valid += GitIgnoreSpec.from_lines([line]).patterns
        except ValueError:
            continue  # git passes over a bad pattern too
    return [(folder.rstrip("/") + "/", GitIgnoreSpec(valid))]


def _inherited_rules(root: str) -> Rules:
    """Those of the folders between the top of the repository and `root`."""
    above = [Path(root), *Path(root).parents]
    top = next((index for index, folder in enumerate(above) if (folder / ".git").exists()), None)
    if top is None:
        return []
    rules = _rules_in(str(above[top]), ".git/info/exclude")
    rules += (rule for folder in reversed(above[1 : top + 1]) for rule in _rules_in(str(folder)))
    return [] if _ignored(root + "/", rules) else rules  # the user asked for this folder by name


def _ignored(path: str, rules: Rules) -> bool:
    for folder, spec in reversed(rules):
        if path != folder and (verdict := spec.check_file(path.removeprefix(folder)).include) is not None:
            return verdict
    return False


class _Included:
    """The patterns of sync_include. They are gitignore's, but one that does not start with * counts from workdir."""

    def __init__(self, spec: JobSpec) -> None:
        self._root = os.path.expanduser(spec.workdir).rstrip("/") + "/"
        self._patterns = {
            text: text.removeprefix(self._root).removeprefix("./").lstrip("/") for text in spec.sync_include
        }
        try:
            self._specs = {
                text: GitIgnoreSpec.from_lines([pattern if pattern.startswith("*") else f"/{pattern}"])
                for text, pattern in self._patterns.items()
            }
        except ValueError as error:
            raise InputError(f"sync_include: {error}") from None

    def matches(self, path: str) -> bool:
        return any(spec.match_file(path.removeprefix(self._root)) for spec in self._specs.values())

    def may_match_below(self, folder: str) -> bool:
        name = folder.removeprefix(self._root) + "/"
        fixed = (re.split(r"[*?\[\\]", pattern)[0] for pattern in self._patterns.values())
        return any(start.startswith(name) or name.startswith(start) for start in fixed)

    def unused(self, names: Iterable[str]) -> str:
        listed = list(names) if self._specs else []
        return next((text for text, spec in self._specs.items() if not any(map(spec.match_file, listed))), "")


def _walk(
    folder: str, rules: Rules, own_home: str, included: _Included, in_ignored: bool = False
) -> Iterator[tuple[str, os.stat_result]]:
    rules = rules + _rules_in(folder)
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        is_folder = entry.is_dir(follow_symlinks=False)
        if entry.name == ".git" or entry.path == own_home:
            continue
        ignored = in_ignored or _ignored(entry.path + "/" * is_folder, rules)
        shipped = not ignored or included.matches(entry.path + "/" * is_folder)
        if shipped and (is_folder or entry.is_symlink() or entry.is_file()):
            yield entry.path, entry.stat(follow_symlinks=False)
        if is_folder and (shipped or included.may_match_below(entry.path)):
            yield from _walk(entry.path, rules, own_home, included, ignored)
