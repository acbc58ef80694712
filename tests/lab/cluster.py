"""A throwaway ssh cluster on one machine: `head`, `n1`, `n2`, ...

Each host has its own network, process table, hostname and mounts, and a real OpenSSH server as its first process. The
hosts share a home folder and can reach only each other. Needs root, openssh-server and iproute2.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
PATH = f"{Path(sys.executable).parent}:{SYSTEM_PATH}"

# /sys/fs/cgroup is hidden, because users of real nodes cannot write to it.
_BOOT = """
set -e
hostname {name}
ip link set lo up
mount --bind {root}/hosts /etc/hosts
mount --bind {root}/passwd /etc/passwd
for folder in /run /dev/shm /sys/fs/cgroup {tmp}; do mount -t tmpfs tmpfs $folder; done
mkdir -m 755 /run/sshd
exec /usr/sbin/sshd -D -e -f {root}/sshd_config -o PidFile={root}/{name}.ready {options}
"""
# A private /tmp would hide a checkout or an interpreter that lives there.
PRIVATE_TMP = not any(str(Path(p).resolve()).startswith("/tmp/") for p in (__file__, sys.prefix, sys.base_prefix))


def missing():
    """Why a cluster cannot be built here, if it cannot."""
    if os.geteuid():
        return "the ssh test hosts need root"
    absent = [tool for tool in ("sshd", "ip", "nsenter", "unshare") if not shutil.which(tool, path=SYSTEM_PATH)]
    return f"the ssh test hosts need {', '.join(absent)}" if absent else None


def wait_for(condition, seconds=60, step=None):
    """Without a `step` it looks less often as time passes, to leave the cores to what it waits for."""
    began = time.monotonic()
    while not (result := condition()) and (waited := time.monotonic() - began) < seconds:
        time.sleep(step or min(0.01 + waited / 100, 0.1))
    return result


class Cluster:
    def __init__(self, size=2, sshd=None):
        """`sshd` gives extra server options by host."""
        self.nodes = [f"n{number}" for number in range(1, size + 1)]
        self.hosts = ["head", *self.nodes]
        self.root = Path(tempfile.mkdtemp(prefix="orch-lab-", dir="/var/tmp"))
        self.home = self.root / "home"
        self._sshd = sshd or {}
        self._keepers = {}
        self._init = {}
        self._spaces = {}  # held open: a dead host's pid is reused, but an open namespace's id is not
        self._started = []

    def __enter__(self):
        try:
            self._write_files()
            for host in self.hosts:
                self._boot(host)
            self._wire()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in (*self._keepers.values(), *self._started):
            process.kill()
        for process in (*self._keepers.values(), *self._started):
            process.wait()
        wait_for(lambda: not any(map(self._is_on, self._spaces)), 5)
        while self._spaces:
            os.close(self._spaces.popitem()[1])
        shutil.rmtree(self.root, ignore_errors=True)

    def address(self, host):
        number = 10 + self.hosts.index(host)
        return f"198.18.{number // 250}.{number % 250 + 1}"

    def popen(self, host, argv, env=None, cwd=None, **options):
        """Start `argv` on `host` with a login's environment plus `env`."""
        login = {"HOME": str(self.home), "USER": "root", "LOGNAME": "root", "PATH": PATH, "LANG": "C.UTF-8"}
        enter = ["nsenter", "-t", str(self._first(host)), "-n", "-m", "-u", "-p", "env", "-C", str(cwd or self.home)]
        options.setdefault("stdin", subprocess.DEVNULL)
        # nsenter stops when its child does, and in our process group it would be hung up if our own shell then left.
        options.setdefault("start_new_session", True)
        self._started.append(subprocess.Popen([*enter, *map(str, argv)], env=login | (env or {}), **options))
        return self._started[-1]

    def shell(self, host, script, env=None):
        process = self.popen(host, ["bash", "-ec", script], env, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        output, errors = process.communicate()
        assert process.returncode == 0, f"failed on {host}: {script}\n{errors.decode()}"
        return output.decode()

    def path(self, host, path):
        """A path as `host` sees it."""
        return Path(f"/proc/{self._first(host)}/root{path}")

    def processes(self, *hosts):
        """{pid on this machine: (host, name, command line)} of the live processes, apart from the ssh listeners."""
        spaces = {self._space(host): host for host in hosts or self.hosts}
        found = {}
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError):
                host = spaces.get(space_of(pid))
                if host and pid != self._init[host] and (command := Path(f"/proc/{pid}/cmdline").read_bytes()):
                    name = Path(f"/proc/{pid}/comm").read_text().strip()
                    found[pid] = host, name, command.replace(b"\0", b" ").decode(errors="replace").strip()
        return found

    def kill(self, pid, number=signal.SIGKILL):
        """Signal a process, but only one of this cluster's."""
        with suppress(ProcessLookupError):
            handle = os.pidfd_open(pid)  # before the check, so that the pid cannot change hands after it
            try:
                if space_of(pid) in map(self._space, self.hosts):
                    signal.pidfd_send_signal(handle, number)
            finally:
                os.close(handle)

    def unplug(self, node):
        """Drop the node's packets silently, both ways."""
        self._ip("head", f"link set {node} nomaster")

    def plug(self, node):
        self._ip("head", f"link set {node} master switch")

    def go_offline(self, offline=True):
        """Cut the head off silently. The nodes still reach each other."""
        chain = "add chain ip wall in { type filter hook input priority 0; }; add rule ip wall in iifname switch drop"
        self.shell("head", f"nft 'add table ip wall; {chain if offline else 'delete table ip wall'}'")

    def throttle(self, host, rate=None):
        """Limit what `host` sends, as in 2mbit. Without a rate, lift the limit."""
        queue = f"tbf rate {rate} burst 16k latency 200ms" if rate else "pfifo"
        self.shell(host, f"tc qdisc replace dev {'switch' if host == 'head' else 'eth0'} root {queue}")

    def delay(self, seconds):
        """Add this to every round trip between the head and a node. The kernel here need not have netem."""
        line = self.popen(
            "head", [sys.executable, Path(__file__).with_name("delay.py"), seconds], stdout=subprocess.PIPE
        )
        line.stdout.readline()
        self.shell(
            "head",
            "for key in ip_forward=1 conf/slow/accept_local=1 conf/all/rp_filter=0 conf/slow/rp_filter=0; do "
            "echo ${key#*=} > /proc/sys/net/ipv4/${key%=*}; done; ip link set slow up txqueuelen 10000; "
            f"ip route add default dev slow src {self.address('head')} table 9; "
            f"ip rule add iif lo to {self.address('head')}/16 table 9",
        )
        return line

    def power_off(self, node):
        self.unplug(node)
        self.kill(self._first(node))

    def _space(self, host):
        return os.readlink(f"/proc/self/fd/{self._spaces[host]}")

    def _is_on(self, host):
        return space_of(self._init[host]) == self._space(host)

    def _first(self, host):
        assert self._is_on(host), f"{host} is off"
        return self._init[host]

    def _write_files(self):
        self.root.chmod(0o755)
        ssh = self.home / ".ssh"
        ssh.mkdir(parents=True, mode=0o700)
        for key in (self.root / "host_key", ssh / "id_ed25519"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        shutil.copy(ssh / "id_ed25519.pub", ssh / "authorized_keys")
        self.host_key = (self.root / "host_key.pub").read_text()
        (ssh / "known_hosts").write_text("".join(f"{h},{self.address(h)} {self.host_key}" for h in self.hosts))
        names = "".join(f"{self.address(host)} {host}\n" for host in self.hosts)
        (self.root / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        users = [f"root:x:0:0::{self.home}:/bin/bash", "sshd:x:199:65534::/run/sshd:/usr/sbin/nologin"]
        (self.root / "passwd").write_text("\n".join(users) + "\n")
        options = [f"HostKey {self.root}/host_key", "StrictModes no", "UsePAM yes", "PasswordAuthentication no"]
        (self.root / "sshd_config").write_text("\n".join([*options, "KbdInteractiveAuthentication no", ""]))

    def add_user(self, name, shell="/bin/bash"):
        """An unprivileged user whom root's key can log in as. Returns their home."""
        home, uid = self.root / name, 1500 + len((self.root / "passwd").read_text().splitlines())
        (home / ".ssh").mkdir(parents=True)
        shutil.copy(self.home / ".ssh/authorized_keys", home / ".ssh")
        os.chown(home, uid, uid)
        with open(self.root / "passwd", "a") as passwd:
            passwd.write(f"{name}:*:{uid}:{uid}::{home}:{shell}\n")
        return home

    def _boot(self, host):
        isolate = [
            "setpriv",
            "--pdeathsig",
            "KILL",
            "unshare",
            "--net",
            "--uts",
            "--pid",
            "--mount-proc",
            "--kill-child",
        ]
        options = " ".join(f"-o{option}" for option in self._sshd.get(host, ()))
        script = _BOOT.format(name=host, root=self.root, options=options, tmp="/tmp" if PRIVATE_TMP else "")
        log = self.root / f"{host}.log"
        with log.open("wb") as out:
            keeper = self._keepers[host] = subprocess.Popen(
                [*isolate, "sh", "-c", script],
                env={"PATH": SYSTEM_PATH},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
                start_new_session=True,
            )
        assert wait_for((self.root / f"{host}.ready").exists, 30), f"{host} did not boot: {log.read_text()}"
        self._init[host] = child_of(keeper.pid)
        self._spaces[host] = os.open(f"/proc/{self._init[host]}/ns/pid", os.O_RDONLY)

    def _ip(self, host, *commands):
        enter = ["nsenter", "-t", str(self._first(host)), "-n", "ip", "-batch", "-"]
        subprocess.run(enter, input="\n".join(commands) + "\n", text=True, check=True, env={"PATH": SYSTEM_PATH})

    def _wire(self):
        # A bridge without an address of its own changes it when a port leaves, which would cut off the other nodes.
        bridge = "link add switch address 02:00:00:00:00:01 type bridge"
        self._ip("head", bridge, f"addr add {self.address('head')}/16 dev switch", "link set switch up")
        for node in self.nodes:
            cable = f"link add {node} type veth peer name eth0 netns {self._init[node]}"
            self._ip("head", cable, f"link set {node} master switch up")
            self._ip(node, f"addr add {self.address(node)}/16 dev eth0", "link set eth0 up")


def space_of(pid):
    try:
        return os.readlink(f"/proc/{pid}/ns/pid")
    except OSError:
        return None


def child_of(pid):
    return int(wait_for(Path(f"/proc/{pid}/task/{pid}/children").read_text, 10, 0.001))
