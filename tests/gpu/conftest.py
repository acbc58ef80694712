import pytest

from lab import gpu


@pytest.fixture(autouse=True)
def simulator():
    if not gpu.simulator():
        pytest.skip("SIMGPU does not name a folder made by tests/simgpu/install")


@pytest.fixture
def on_gpu(site):
    """Submits a job whose ranks are spread over two hosts, on the simulated GPU."""

    def job(command, ranks, env=None, **keys):
        program, *args = command.split()
        site.hostfile({"n1": ranks // 2, "n2": ranks - ranks // 2})
        site.job(program=program, args=args, **gpu.simulated(site.home, env), **keys)
        return site.submit()

    return job
