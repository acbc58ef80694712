"""The server's settings, kept so that a server which starts by itself is the same as the last one."""

import json
from dataclasses import dataclass, field

from orch.model.hosts import Host, host_to_json
from orch.model.text import InputError

from .files import FORMAT, write_private
from .home import Home

_FILE = "server-settings.json"


@dataclass(frozen=True)
class ServerSettings:
    listen: str = "auto"
    pool: tuple[Host, ...] = ()
    tls_cert: str | None = None
    tls_key: str | None = None
    insecure: bool = False
    names: list[str] = field(default_factory=list)  # that clients may put in the Host header

    @property
    def tls(self) -> bool:
        return bool(self.tls_cert)

    def save(self, home: Home) -> None:
        settings = vars(self) | {"pool": [host_to_json(host) for host in self.pool]}
        write_private(home.path / _FILE, json.dumps({"format": FORMAT, "settings": settings}).encode())

    @classmethod
    def load(cls, home: Home) -> "ServerSettings":
        try:
            stored = json.loads((home.path / _FILE).read_bytes())["settings"]
            return cls(**stored | {"pool": tuple(Host(**host) for host in stored["pool"])})
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        except (OSError, ValueError, TypeError, KeyError):
            raise InputError(f"{home.path / _FILE} is unreadable; run `orch server` with --pool or --no-pool") from None
