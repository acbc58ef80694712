"""`orch check` and `orch drill`."""

import json

# The forms of nvidia-smi's manual, for --format=csv,noheader,nounits.
NVIDIA_SMI = """\
#!/bin/sh
case "$1" in
--query-gpu=index,uuid,name)
    echo "0, GPU-11111111-aaaa, NVIDIA H100 80GB HBM3"
    [ "$(hostname)" = n2 ] || echo "1, GPU-22222222-bbbb, NVIDIA H100 80GB HBM3" ;;
--query-compute-apps=*) [ "$(hostname)" != n3 ] || echo "GPU-22222222-bbbb, 4242, 70000, python" ;;
*utilization*)
    while :; do echo "0, GPU-11111111-aaaa, 90, 1024"; echo "1, GPU-22222222-bbbb, 70, 1024"; sleep 1; done ;;
esac
"""


def results(command):
    return {(row["check"], host): row for row in json.loads(command.out) for host in row["hosts"]}


def test_a_sound_cluster_passes_with_equal_hosts_folded(site):
    site.hostfile({"n1": 1, "n2": 1})
    site.job("check_in()")
    table = site.orch("check", "hostfile", "job.yaml", "--all-reduce").out
    rows = {line.split()[0]: line.split()[1:] for line in table.splitlines()}
    for check in ("login", "folder", "script", "interpreter", "torch", "deepspeed", "clock", "all-reduce"):
        assert rows[check][:2] == ["ok", "n[1-2]"], table
    assert rows["master"][:2] == ["ok", "n2"] and "across 2 ranks" in table and {"disk", "/dev/shm"} <= rows.keys()
    assert not site.records() and site.orch("ls", "--json").out.strip() == "[]"
    site.orch("check", "hostfile")
    site.assert_empty()


def test_each_problem_is_named_with_its_fix(make_site):
    site = make_site(6)
    site.write("bin/nvidia-smi", NVIDIA_SMI, 0o755)
    site.write("old/torch-1.0.dist-info/METADATA", "Name: torch\nVersion: 1.0\n")
    site.write("hostfile", "n[1-5] slots=2\nn6 slots=2 port=9\n")
    site.shell("n4", f"mount -o remount,size=64m /dev/shm; ip route add unreachable {site.address('n1')}")
    own = {"n4": {"env": {"PYTHONPATH": "old"}}, "n5": {"workdir": "/no/folder"}}
    site.job("pass", setup="PATH=$HOME/bin:$PATH", hosts=own)
    found = results(site.orch("check", "hostfile", "job.yaml", "--json", status=1))
    problems = {key: row["text"] for key, row in found.items() if row["level"] != "ok" and key[0] != "disk"}
    expected = {
        ("GPUs", "n2"): "2 slots but 1 GPU; lower slots=",
        ("GPUs free", "n3"): "pid 4242 (python, 70000 MiB) on GPU 1; wait for it",
        ("torch", "n4"): "1.0, but 2.",
        ("/dev/shm", "n4"): "--shm-size",
        ("master", "n4"): "set master_addr",
        ("folder", "n5"): "/no/folder is missing",
        ("login", "n6"): "check that sshd runs",
    }
    assert problems.keys() == expected.keys()
    assert all(text in problems[key] for key, text in expected.items())
    site.assert_empty()


def test_gpu_use_is_sampled_where_nvidia_smi_exists(site):
    site.write("bin/nvidia-smi", NVIDIA_SMI, 0o755)
    site.run("time.sleep(8)", setup="PATH=$HOME/bin:$PATH")
    last = json.loads((site.folder(site.report["id"]) / "samples.json").read_text())[-1]
    assert (last["gpu"], last["gpu_memory"]) == (80, 4 << 30)


def test_a_drill_reports_no_survivors_and_spares_a_running_job(site):
    site.job("check_in()\nwait_for()")
    bystander = site.submit()
    site.wait_started()
    table = site.orch("drill", "hostfile").out
    assert table.count("  ok  ") == 6 and "n2 was lost: its agent was killed" in table
    site.go()
    bystander.finish(0)
    site.assert_empty()
    site.write("hostfile", "n1 slots=1 port=9")
    assert "connection refused" in site.orch("drill", "hostfile", status=255).out
