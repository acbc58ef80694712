import os
import pty
import re
import subprocess

from lab.cluster import wait_for

BIG_FLOOD = """
    for _ in range(300): os.write(1, (b'x' * 99 + b'\\n') * 1000)
    check_in()
    while not (last and os.path.exists('go')): os.write(1, b'more\\n'); time.sleep(0.01)
    sys.exit(5)
"""


def test_lines_are_whole_prefixed_on_their_stream_and_stored(site):
    command = site.run("""
        for number in range(3000):
            os.write(1, b"%d:" % rank); os.write(1, b"%d\\n" % number)
        os.write(1, b"slow "); time.sleep(0.5); os.write(1, b"line\\n")
        os.write(2, b"to stderr\\n")
        sys.stdout.buffer.write(bytes([97 + rank]) * 3_000_000 + b"\\n\\xff\\x00\\xfe\\nno newline")
    """)
    for rank, host in enumerate(["n1", "n1", "n2", "n2"]):
        expected = [b"%d:%d" % (rank, number) for number in range(3000)]
        expected += [b"slow line", bytes([97 + rank]) * 3_000_000, b"\xff\x00\xfe", b"no newline"]
        prefix = f"[rank {rank} {host}] ".encode()
        assert [line[len(prefix) :] for line in command.raw.split(b"\n") if line.startswith(prefix)] == expected
        assert f"[rank {rank} {host}] to stderr\n" in command.err
        stored = (site.folder(site.report["id"]) / f"attempt-1/part-0/rank-{rank}.log").read_bytes()
        assert stored.replace(b"to stderr\n", b"") == b"\n".join(expected) + b"\n"
        assert site.orch("logs", "--rank", rank).raw == stored
    assert command.raw.count(b"\n") == 4 * 3004
    assert site.orch("logs", "--rank", 3, "--tail", 6).raw.split(b"\n") == stored.split(b"\n")[-7:]
    assert re.fullmatch(
        r"20\S+\.\d{3}Z \[rank \d n\d\] no newline\n", site.orch("logs", "--tail", 1, "--timestamps").out
    )
    assert sorted(site.orch("logs").raw.splitlines()) == sorted(
        command.raw.splitlines() + [line.encode() for line in command.err.splitlines() if line.startswith("[rank")]
    )


def test_a_progress_bar_updates_live(site):
    site.job("if last: print('\\r 10%', end='')\nwait_for()\nif last: print('\\r100%')")
    command = site.submit().said("[rank 3 n2]  10%")
    site.go()
    assert command.finish(0).raw == b"\r[rank 3 n2]  10%\r[rank 3 n2] 100%\n"


def test_piping_into_head_ends_the_job(site):
    site.job("while True: print('line'); time.sleep(0.01)")
    command = site.start("bash", "-c", "orch submit hostfile job.yaml | head -n 2; exit ${PIPESTATUS[0]}").finish(141)
    assert command.out.count("line") == 2 and "Traceback" not in command.err
    site.assert_empty()


def test_a_blocked_terminal_stalls_neither_the_ranks_nor_the_stop(site):
    site.job(BIG_FLOOD)
    command = site.submit(stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    site.wait_started()
    site.go()
    command.finish(5)
    site.assert_empty()
    assert site.orch("logs", "--rank", 0).out.count("x" * 99 + "\n") == 300_000


def test_a_closed_terminal_does_not_disturb_a_job_that_ignores_hup(site):
    site.job("check_in()\nwait_for()\nprint('into the void')")
    master, terminal = pty.openpty()
    command = site.submit(stdout=terminal, stderr=terminal)
    site.wait_started()
    os.close(master)
    os.close(terminal)
    site.go()
    command.finish(0)


def test_a_full_disk_costs_stored_output_and_nothing_else(site):
    site.shell("head", "mount -t tmpfs -o size=1m tmpfs /mnt")
    site.job(BIG_FLOOD)
    env = {"ORCH_HOME": "/mnt/orch"}
    command = site.submit(env=env)
    site.wait_started()
    site.go()
    command.finish(5)
    assert "No space left" in command.err and command.raw.count(b"x" * 99 + b"\n") == 1_200_000
    assert "rank 3 on n2 exited with status 5" in site.orch("status", env=env).out
    site.assert_empty()


def test_a_home_that_cannot_be_written_does_not_stop_the_job(site):
    site.job("print('ran')")
    command = site.submit(env={"ORCH_HOME": "/proc/nowhere"}).finish(0)
    assert command.out.count("ran\n") == 4 and "cannot write to /proc/nowhere" in command.err


def test_stored_logs_keep_their_start_and_end_within_the_limit(site):
    site.hostfile({"n1": 1})
    site.run("for number in range(200_000): print(f'line {number:040}')", log_limit="2MB")
    text = site.orch("logs", "--rank", 0).out
    assert text.startswith(f"line {0:040}\n") and text.endswith(f"line {199_999:040}\n")
    assert text.count("[orch: gap") == 1 and len(text) < 3_000_000


def test_colour_appears_only_on_a_terminal(site):
    command = site.run("sys.exit(1)", 1)
    assert "\x1b" not in command.err + site.orch("ls").out + site.orch("status").out
    master, terminal = pty.openpty()
    site.orch("ls", stdout=terminal, env={"TERM": "xterm", "COLUMNS": "150"})
    assert re.search(rb"\x1b\[31mfailed", os.read(master, 10_000))
    os.close(master)
    os.close(terminal)


def test_progress_is_shown_while_connecting(site):
    site.job("pass", setup='[ "$(hostname)" = n1 ] || while [ ! -e go ]; do sleep 0.1; done')
    command = site.submit().said("2 of 2 hosts connected, waiting for n2")
    site.go()
    command.finish(0)
    assert wait_for(lambda: not site.left())
