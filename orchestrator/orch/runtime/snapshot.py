"""The snapshot of workdir that `sync: true` ships. It is copied at submit, so later edits reach no attempt."""

import hashlib
import os
import stat
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from orch.model.text import InputError, decode, size

MAX_FILES = 50_000

Rules = list[tuple[str, GitIgnoreSpec]]  # each with the folder that it governs, outermost first


def scan(root: str, limit: int, own_home: Path) -> list[tuple[str, os.stat_result]]:
    found, sizes = [], Counter[str]()
    try:
        for path, status in _walk(root, _inherited_rules(root), str(own_home)):
            name = os.path.relpath(path, root)
            found.append((name, status))
            sizes[name.partition("/")[0]] += status.st_size if stat.S_ISREG(status.st_mode) else 0
            if len(found) > MAX_FILES:
                raise InputError(f"sync: {root} has more than {MAX_FILES:,} files; list what is not code in .gitignore")
    except OSError as error:
        raise InputError(f"sync: {error.filename}: {error.strerror}; fix that, or list it in .gitignore") from None
    if sizes.total() > limit:
        largest = ", ".join(f"{name} ({size(amount)})" for name, amount in sizes.most_common(3))
        raise InputError(
            f"sync: {root} is too large: {size(sizes.total())}, over the limit of {size(limit)}. "
            f"Most of it is {largest}; list data in .gitignore, or raise sync_limit"
        )
    return found


def take(root: str, found: list[tuple[str, os.stat_result]], target: Path) -> list[Any]:
    """Copy the contents into `target` by digest. Returns the file list of orch_agent.messages.Prepare."""
    files: list[Any] = []
    try:
        target.mkdir(mode=0o700, parents=True)
        for name, status in found:
            path = os.path.join(root, name)
            if not stat.S_ISREG(status.st_mode):
                files.append([name, "", 0, 0, os.readlink(path) if stat.S_ISLNK(status.st_mode) else ""])
                continue
            digest, part = hashlib.sha256(), target / "part"
            with open(path, "rb") as source, open(os.open(part, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as copy:
                while data := source.read(1 << 20):
                    digest.update(data)
                    copy.write(data)
                files.append([name, digest.hexdigest(), copy.tell(), stat.S_IMODE(status.st_mode) & 0o777, ""])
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


def _walk(folder: str, rules: Rules, own_home: str) -> Iterator[tuple[str, os.stat_result]]:
    rules = rules + _rules_in(folder)
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        is_folder = entry.is_dir(follow_symlinks=False)
        if entry.name == ".git" or entry.path == own_home or _ignored(entry.path + "/" * is_folder, rules):
            continue
        if is_folder or entry.is_symlink() or entry.is_file():
            yield entry.path, entry.stat(follow_symlinks=False)
        if is_folder:
            yield from _walk(entry.path, rules, own_home)
