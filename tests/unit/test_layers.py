"""Imports run one way. See docs/architecture.md."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from lab.site import REPOSITORY

PURE = {"model", "diagnose", "machines"}
LAYERS = [
    "model",
    "diagnose",
    "machines",
    "inputs",
    "concurrency",
    "transport",
    "store",
    "runtime",
    "upkeep",
    "api",
    "web",
    "cli",
]
MAY_IMPORT = {layer: set(LAYERS[:index]) for index, layer in enumerate(LAYERS)}
IMPURE = {"asyncio", "os", "time", "socket", "subprocess", "threading", "random", "secrets", "datetime", "sys"}


def imports(root, folder):
    paths = list((REPOSITORY / root / folder).rglob("*.py"))
    assert paths
    for path in paths:
        package = ".".join(path.relative_to(REPOSITORY / root).parts[:-1])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path.relative_to(REPOSITORY / root), alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (
                    (path.relative_to(REPOSITORY / root), f"{module}.{alias.name}".split(".")) for alias in node.names
                )


def test_layers_import_downwards():
    for layer, allowed in MAY_IMPORT.items():
        for file, name in imports("orchestrator", f"orch/{layer}"):
            assert name[0] not in ("torch", "deepspeed"), file
            assert name[0] != "orch" or name[1] in {layer, "__version__", *allowed}, (layer, file, name)


def test_no_import_runs_in_a_circle():
    for root, package in (("orchestrator", "orch"), ("agent", "orch_agent")):
        paths = (REPOSITORY / root / package).rglob("*.py")
        graph = {path.relative_to(REPOSITORY / root).with_suffix("").parts: set() for path in paths}
        for file, name in imports(root, package):
            graph[file.with_suffix("").parts] |= {tuple(name[:end]) for end in range(len(name) + 1)} & graph.keys()
        assert len(list(TopologicalSorter(graph).static_order())) > 40  # it raises on a circle


def test_every_task_has_an_owner():
    for path in (REPOSITORY / "orchestrator").rglob("*.py"):
        assert "asyncio.create_task" not in path.read_text() or path.name == "tasks.py", path


def test_the_core_has_no_io_and_no_clock():
    for layer in PURE:
        for file, name in imports("orchestrator", f"orch/{layer}"):
            assert name[0] not in IMPURE, (file, name)
            assert name[0] != "orch_agent" or name[1] == "protocol", (file, name)


def test_the_agent_uses_the_standard_library_alone_and_the_probe_only_itself():
    for file, name in imports("agent", "orch_agent"):
        assert name[0] in sys.stdlib_module_names or name[0] == "orch_agent", (file, name)
    for file, name in imports("agent", "orch_agent/probe"):
        assert name[0] != "orch_agent" or name[1] in ("probe", "protocol"), (file, name)  # the latter only for types


def test_a_launch_does_not_load_the_web_stack():
    code = "import sys, orch.cli.commands, orch.cli.submit, orch.cli.foreground; print(*sys.modules)"
    loaded = set(
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    )
    assert "orch.runtime.runner" in loaded and not loaded & {"fastapi", "uvicorn", "httpx", "rich", "asyncssh", "torch"}
