"""Standbys: a warm start is like a cold one, or it is not made."""

import json
import signal
from pathlib import Path

import pytest

from lab.cluster import wait_for

LIBRARY = "import os\nmode = os.environ.get('MODE')\n"
SCRIPT = """
"A script that tells how it was started."
{before}
import json, os, pickle, sys, time
import slow
import helper
class Thing: pass
attempt, rank = os.environ["ORCH_ATTEMPT"], os.environ["RANK"]
facts = dict(
    argv=sys.argv, name=__name__, file=__file__, path=sys.path, folder=os.getcwd(), mode=slow.mode,
    pickled=pickle.dumps(Thing()).hex(), order=[name for name in sys.modules if name in ("json", "slow", "helper")],
    policy=os.sched_getscheduler(0), oom=open("/proc/self/oom_score_adj").read(), variables=sorted(os.environ),
    place=[os.environ[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")],
)
print("FACTS", attempt, rank, json.dumps(facts))
while attempt == "1":
    time.sleep(0.02)
"""
WARM = {"max": 1, "warm": True, "backoff": 0}


def prepare(site, before="", library=LIBRARY, **keys):
    site.write("lib/site-packages/slow.py", library)
    site.write("helper.py", "import os\nopen('ran', 'a').write(os.environ['ORCH_ATTEMPT'])\n")
    site.write("train.py", SCRIPT.format(before=before))
    program = {} if "module" in keys else {"script": "train.py"}
    env = {"PYTHONPATH": str(site.home / "lib/site-packages")}
    site.job(**{"args": ["a b", "--c"], "restart": WARM, "env": env, **program, **keys})


def facts(command, attempt):
    rows = (line.partition("FACTS ")[2].split(" ", 2) for line in command.out.splitlines() if "FACTS " in line)
    return {rank: json.loads(text) for number, rank, text in rows if number == str(attempt)}


def of_attempt(site, host, attempt):
    wanted = b"\0ORCH_ATTEMPT=%d\0" % attempt
    return [pid for pid in site.find(host, " train") if wanted in Path(f"/proc/{pid}/environ").read_bytes()]


def crash(site, command, host="n2"):
    assert wait_for(lambda: len(facts(command, 1)) == 4)
    site.kill(of_attempt(site, host, 1)[0])


@pytest.mark.parametrize("keys", [{}, {"module": "train"}], ids=["script", "module"])
def test_a_warm_rank_is_like_a_cold_one(site, keys):
    prepare(site, setup="echo >> setups; export MODE=set-up", **keys)
    command = site.submit().said("standbys are ready on n[1-2]")
    assert "2" not in (site.home / "ran").read_text() and len((site.home / "setups").read_text()) == 2
    crash(site, command)
    command.finish(0).said("4 ranks running on 2 nodes, 4 warm")
    assert facts(command, 2) == facts(command, 1) and facts(command, 2)["3"]["mode"] == "set-up"
    site.assert_empty()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("script sets a variable", "train.py:4 runs before its slow imports"),
        ("library is upgraded", "slow.py has changed"),
        ("library reads the port", "MASTER_PORT has changed"),
        ("standby is killed", "a standby has died"),
    ],
)
def test_where_a_warm_start_might_differ_it_is_cold_and_says_why(site, change, reason):
    sets = change == "script sets a variable"
    library = LIBRARY + "os.environ['MASTER_PORT']\n" * ("port" in change)
    prepare(site, "import os\nos.environ['MODE'] = 'own'" * sets, library)
    command = site.submit().said(reason if sets else "standbys are ready")
    if change == "library is upgraded":
        site.write("lib/site-packages/slow.py", "mode = 'new'")
    if change == "standby is killed":
        site.kill(of_attempt(site, "n1", 2)[0])
        command.said("n1 has no standbys")
    crash(site, command)
    command.finish(0)
    assert reason in command.err.partition("started cold")[2] and ", 4 warm" not in command.err
    mode = "own" if sets else "new" if "upgraded" in change else None
    assert [rank["mode"] for rank in facts(command, 2).values()] == [mode] * 4
    site.assert_empty()


def test_a_spare_is_warm_too(make_site):
    site = make_site(3)
    prepare(site, restart=WARM | {"spares": 1}, node_timeout="5s", grace="1s")
    command = site.submit().said("standbys are ready on n[1-3]")
    site.power_off("n1")
    command.finish(0).said("4 ranks running on 2 nodes, 4 warm")
    assert facts(command, 2)["0"]["place"] == ["0", "4", "0"] and site.report["nodes"][0]["host"] == "n3"
    site.assert_empty()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_standbys_end_with_the_launcher_and_never_run_the_script(site, number):
    prepare(site)
    command = site.submit().said("standbys are ready")
    assert len(of_attempt(site, "n1", 2)) == 2
    command.signal(number)
    command.finish()
    site.assert_empty()
    assert "2" not in (site.home / "ran").read_text()


@pytest.mark.parametrize("sets", [False, True])
def test_what_torch_imports_later_is_made_early_unless_the_users_code_could_matter_to_it(site, sets):
    site.write("lib/site-packages/torch/__init__.py", "")
    site.write("lib/site-packages/torch/_dynamo/__init__.py", "import os\nlevel = os.environ.get('DYNAMO_LEVEL')")
    prepare(site, "import torch")
    site.write("late.py", "import os\n" + "os.environ['DYNAMO_LEVEL'] = '3'" * sets)
    site.write("helper.py", "import sys\nprint('early:', 'torch._dynamo' in sys.modules)\nimport late")
    command = site.submit().said("standbys are ready")
    crash(site, command)
    assert command.finish(0).said(", 4 warm").out.count("early: True") == (0 if sets else 4)


@pytest.mark.parametrize("keys", [{"sync": True}, {"sync_dir": "~/.runs/own"}], ids=["sync", "sync_dir"])
def test_standbys_share_a_synced_folder_with_the_ranks(make_site, keys):
    site = make_site(1)
    site.hostfile({"n1": 4})
    prepare(site, **keys)
    site.write(".gitignore", ".*\n")
    command = site.submit().said("standbys")
    crash(site, command, "n1")
    command.finish(0).said(", 4 warm")
    site.assert_empty()
