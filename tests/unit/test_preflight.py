from orch.model.hosts import Host
from orch.upkeep import preflight

GPUS = "0, GPU-aaaa-1, NVIDIA A100-SXM4-80GB\n1, GPU-bbbb-2, NVIDIA A100-SXM4-80GB"
FACTS = {"disk": 10**12, "shm": 10**11, "gpus": GPUS, "devices": "0,1"}


def problems(skew=0.0, **facts):
    survey = preflight.Survey(Host("n1", range(2)), facts=FACTS | facts, skew=skew)
    return {(result.check, result.level): result.text for result in preflight.judge([survey]) if result.level != "ok"}


def test_clock_and_disk():
    assert problems() == {}
    assert "-90 s from this machine; run NTP" in problems(skew=-90)["clock", "warn"]
    assert problems(disk=10**9).keys() == {("disk", "warn")} and problems(disk=0).keys() == {("disk", "fail")}


def test_only_processes_on_the_jobs_own_gpus_count():
    busy = "GPU-bbbb-2, 77, [N/A], /usr/bin/python, the second"
    assert problems(gpu_processes=busy, devices="GPU-aaaa") == {}
    assert "pid 77 (/usr/bin/python, the second) on GPU 1" in problems(gpu_processes=busy)["GPUs free", "fail"]


def test_a_broken_driver():
    said = "Failed to initialize NVML: Driver/library version mismatch"
    assert said in problems(gpu_error=said + "\nNVML library version: 550.1")["GPUs", "fail"]
