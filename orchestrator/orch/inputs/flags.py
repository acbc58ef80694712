"""Command lines that end in a script and its own arguments."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from orch.model.text import InputError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")

    def split(self, argv: Sequence[str]) -> tuple[list[str], list[str]]:
        """After the script. argparse must see nothing past it, or it would take a user's `--num` for a flag of ours."""
        end = 0
        while end < len(argv) and argv[end].startswith("-") and argv[end] != "--":
            end += 1 + self._takes_value(argv[end])
        end += 1 + (list(argv[end : end + 1]) == ["--"])
        return list(argv[:end]), list(argv[end:])

    def _takes_value(self, word: str) -> bool:
        actions = self._option_string_actions
        matches = [word] if word in actions else [name for name in actions if name.startswith(word)]
        return bool(matches) and actions[matches[0]].nargs != 0
