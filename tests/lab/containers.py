"""Real containers on a test cluster's nodes.

podman's own containers descend from its caller, and Docker's do not. So each node also serves Docker's API, from
podman, on a /run/docker.sock of its own: the real `docker` client works there, and a daemon owns what it starts.
"""

import os
import sys
from pathlib import Path

from .cluster import wait_for

IMAGE, NAME = "localhost/lab", "train"
DAEMON = ["podman system service", "conmon", "sleep infinity"]  # what may run on a node that no job uses
TOOLS = Path(os.environ.get("ORCH_TEST_TOOLS", "/var/cache/orch-test"))  # scripts/test fills it
# The image has this machine's /usr, and /inside, which exists nowhere else.
MAKE_TREE = """
mkdir -p /run/image/etc /run/image/usr
mkdir -m 1777 /run/image/tmp
touch /run/image/inside
for folder in bin lib lib64 sbin; do ln -s usr/$folder /run/image/$folder; done
"""
_SETUP = r"""
mount -t tmpfs tmpfs /etc/containers
mount -t tmpfs tmpfs /var/lib
cd /etc/containers
echo '{"default": [{"type": "insecureAcceptAnything"}]}' > policy.json
printf '[storage]\ndriver="vfs"\nrunroot="/run/pod/run"\ngraphroot="/run/pod/graph"\n' > storage.conf
printf '[containers]\ncgroups="disabled"\ndefault_ulimits=[]\nnetns="host"\n' > containers.conf
printf 'volumes=["/usr:/usr:ro"]\n' >> containers.conf
printf '[engine]\ncgroup_manager="cgroupfs"\nevents_logger="none"\nruntime="crun"\n' >> containers.conf
printf '[[registry]]\nlocation="127.0.0.1:5000"\ninsecure=true\n' > registries.conf
tar -C /run/image -c . | podman import -q - localhost/lab >/dev/null 2>&1
setsid podman system service --time 0 unix:///run/docker.sock </dev/null >/dev/null 2>&1 &
timeout 60 sh -c 'until [ -S /run/docker.sock ]; do sleep .05; done'
"""
WITH_TORCH = [word for path in {sys.prefix, sys.base_prefix} - {"/usr"} for word in ("-v", f"{path}:{path}:ro")]


def prepare(site, engine, by, *arguments):
    """Returns the job's `container`."""
    start = f"podman run -d --name {NAME} -v $HOME:$HOME {' '.join(arguments)} {IMAGE} sleep infinity >/dev/null"
    script = MAKE_TREE + _SETUP + start * (by == "name")
    for process in [site.popen(node, ["bash", "-ec", script]) for node in site.nodes]:
        assert process.wait() == 0
    return {"engine": engine, "name": NAME} if by == "name" else {"engine": engine, "image": IMAGE, "args": arguments}


def assert_clean(site, container, nodes=None):
    """Nothing of the job is left, in a container or outside, and only a container that was up before is up now."""
    wanted = [NAME] if "name" in container else []

    def state(node):
        listed = site.shell(node, "ps -e -o stat=,args=").splitlines()  # it shows nested namespaces too
        left = [line for line in listed if line[0] != "Z" and not any(w in line for w in (*DAEMON, "sshd", "ps -e"))]
        return left or [site.shell(node, f"podman ps {flag} --format '{{{{.Names}}}}'").split() for flag in ("", "-a")]

    for node in nodes or site.nodes:
        assert wait_for(lambda node=node: state(node) == [wanted, wanted], 40, 0.3), state(node)
    site.assert_empty("head", ignore=["orch server"])
