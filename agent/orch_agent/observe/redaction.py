"""Keeping secrets out of what verdicts quote, since verdicts go on to the API and to webhooks.

Text is redacted before it is cut: the half of a secret that a cut leaves could no longer be recognized.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

_WORDS = {"KEY", "PASS", "PAT", "AUTH", "PROXY", "CREDENTIAL", "DSN"}
_STRONG = ("SECRET", "PASSWORD", "PASSWD", "PASSPHRASE")
_ENDINGS = (*_STRONG, "TOKEN", "APIKEY", "CREDENTIALS", "_PWD")
_PLACES = ("FILE", "PATH", "DIR", "SOCK")
_SHORTEST = 6  # anything shorter would match ordinary words and numbers
_LOGIN = r"://[^\s/:@]*:([^\s@]+)@"
_ASSIGNMENT = r"""\b([A-Za-z_]\w*)=(\$?'(?:[^']|'\\'')*'|"[^"]*"|\S+)"""


def is_secret(name: str, value: str) -> bool:
    words = name.upper().split("_")
    if value.startswith("/") and (name.upper().endswith(_PLACES) or not any(w.endswith(_STRONG) for w in words)):
        return False  # paths must stay whole
    return name.upper().endswith(_ENDINGS) or any(word in _WORDS or word.endswith(_ENDINGS) for word in words)


class Redactor:
    def __init__(self) -> None:
        self.longest = 0
        self._names: dict[str, str] = {}  # by secret

    def learn(self, env: Mapping[str, str]) -> None:
        found = dict(self._names)
        for name, value in env.items():
            secrets = re.findall(_LOGIN, value) if "://" in value and "@" in value else []
            if is_secret(name, value):
                # A traceback may show a value line by line, or as its repr.
                secrets += [value, repr(value)[1:-1], *(line.strip() for line in value.splitlines())]
            found.update((secret, name) for secret in secrets if len(secret) >= _SHORTEST)
        self._names = dict(sorted(found.items(), key=lambda item: -len(item[0])))
        self.longest = max((len(secret.encode(errors="replace")) for secret in self._names), default=0)

    def learn_assignments(self, script: str) -> None:
        """Those in a shell script or its trace, which need not have been exported."""
        for name, value in re.findall(_ASSIGNMENT, script):
            if not value.strip('"').startswith("$") or value.startswith("$'"):
                self.learn({name: value.lstrip("$").strip("'\";")})

    def clean(self, text: str) -> str:
        for secret, name in self._names.items():
            text = text.replace(secret, f"[${name}]")
        return text

    def tail(self, data: bytes, size: int) -> str:
        """The end of `data`, which must reach `longest` bytes further back than `size` unless it is the whole."""
        cut = max(len(data) - size, 0)
        for secret in self._names:
            encoded = secret.encode(errors="replace")
            start = data.find(encoded, max(cut - len(encoded) + 1, 0), cut + len(encoded) - 1)
            cut = start if 0 <= start < cut else cut
        return self.clean(data[cut:].decode(errors="replace"))
