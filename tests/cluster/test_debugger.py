"""pdb on a remote rank, through a terminal."""

from lab.screen import Screen

SUBMIT = ["orch", "submit", "hostfile", "job.yaml", "--report", "report.json"]


def test_torchs_breakpoint_and_pythons_give_a_prompt_while_the_hang_rules_rest(site):
    site.hostfile({"n1": 1, "n2": 1})
    site.job(
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        secret = 6 * (rank + 6)
        dist.breakpoint(rank=1)
        if last:
            sys.stdout = open(os.devnull, "w")
            breakpoint()
            value = torch.ones(1)
        else:
            value = torch.ones(1)
        dist.all_reduce(value)
        if not last: print("sum", value.item())
        dist.destroy_process_group()
        """,
        hang={"kill_after": "8s", "debugger": "2s"},
    )
    screen = Screen(site, *SUBMIT).shows("rank 1 on n2 is in a debugger").shows("(Pdb)")
    screen.type("up\n").shows("dist.breakpoint(rank=1)\n(Pdb)").type("p secret\n").shows("(Pdb) p secret\n42\n(Pdb)")
    screen.type("c\n").shows("-> value = torch.ones(1)\n(Pdb)")
    screen.type("!time.sleep(10); print('awake')\n").shows("awake\n(Pdb)")
    screen.type("n\n").shows("-> dist.all_reduce(value)\n(Pdb)").type("!value += 4\nc\n").finish(0)
    assert "[rank 0 n1] sum 6.0" in screen.lines
    site.assert_empty()


def test_ranks_take_turns_and_ctrl_c_still_ends_the_job(site):
    site.hostfile({"n1": 1, "n2": 1})
    site.job("if last: wait_for()\nbreakpoint()\nwait_for('never')")
    screen = Screen(site, *SUBMIT).shows("(Pdb)")
    screen.type("!open('go', 'w').close(); print(rank + 10)\n").shows("10\n(Pdb)").type("c\n")
    screen.shows("rank 1 on n2 is in a debugger").type("p rank + 10\n").shows("11\n(Pdb)").type("\x03").finish(130)
    assert site.cause["kind"] == "cancelled"
    site.assert_empty()


def test_a_post_mortem_is_not_taken_for_a_crash_that_lingers(site):
    site.hostfile({"n2": 1})
    site.job("import pdb\nsys.excepthook = lambda *error: pdb.post_mortem(error[2])\nraise KeyError(7)", grace="1s")
    screen = Screen(site, *SUBMIT).shows("(Pdb)").type("!time.sleep(5); print('awake')\n").shows("awake\n(Pdb)")
    screen.type("c\n").finish(1)
    assert "KeyError: 7" in site.cause["message"]


def test_with_nobody_to_answer_the_job_ends_with_that_cause(site):
    command = site.run("if last: breakpoint()\nwait_for()", 124, hang={"debugger": "2s"}, restart={"max": 1})
    assert "If nobody does, the job ends in 2 s" in command.err and site.report["attempts"] == 1
    assert site.cause["ranks"] == [3] and "waited in a debugger at job.py:" in site.cause["message"]


def test_attach_joins_a_detached_job_also_after_a_restart_of_the_server(site):
    site.job("if rank in (1, 3): breakpoint()\nwait_for()")
    job = site.detach()
    follower = site.start("orch", "logs", "-f").said(f"`orch attach {job}` joins it")
    first = Screen(site, "orch", "attach", "--rank", "3").shows("(Pdb)").type("!mark = rank * 11\np 'set'\n")
    first.shows("'set'\n(Pdb)").type("\x04").finish(0)
    site.orch("server", "--stop")
    link = site.orch("server", "--detach").out.strip()
    url, _, read_token = link.partition("/#token=")
    refused = site.orch("attach", job, env={"ORCH_SERVER": url, "ORCH_TOKEN": read_token}, status=2)
    assert "refused the token" in refused.err
    second = Screen(site, "orch", "attach", job, "--rank", "3", env={"ORCH_SERVER": url}).shows("(Pdb)")
    second.type("p mark\n").shows("33\n(Pdb)").type("c\n").finish(0)
    Screen(site, "orch", "attach").shows("rank 1 on n1").shows("(Pdb)").type("q\n").finish(0)
    assert "rank 1 on n1 raised bdb.BdbQuit" in follower.finish(0).err
    site.assert_empty(ignore=["orch server"])
