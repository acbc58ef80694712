"""The standing server, with its pool and its store, on fake nodes and a fake clock."""

import asyncio

import pytest

from lab.fake import PEER_CLOSED
from orch.store.disk import DiskHangs
from orch.store.reading import View

POOL = "n[1-2] slots=2"


def finish(bench, job):
    for name, agent in bench.cluster.starts:
        for rank in sorted(agent.running) if name == job else ():
            agent.exit(rank)


async def test_the_pool_is_first_in_first_out_across_a_restart(bench):
    async with bench.server(POOL) as server:
        first, big, doomed, small = [await server.submit(nodes=nodes) for nodes in (1, 2, 2, 1)]
        await server.wait(first, ["running"])
        await server.http.post(f"/api/v1/jobs/{doomed}/cancel")
        assert (await server.wait(doomed))["exit_code"] == 130
    async with bench.server(POOL) as server:
        await asyncio.sleep(30)
        assert [(await server.service.report(job))["state"] for job in (first, big, small)] == [
            "running",
            *["queued"] * 2,
        ]
        assert [(node["used"], node["slots"]) for node in await server.service.nodes()] == [(2, 2), (0, 2)]
        for job in (first, big, small):
            await server.wait(job, ["running"])
            assert {name for name, agent in bench.cluster.starts if agent.running} == {job}
            finish(bench, job)
        halves = [await server.submit("n1 slots=1") for _ in range(2)]
        assert [(await server.wait(job, ["running"]))["nodes"][0]["slots"] for job in halves] == [[0], [1]]
        refusal = await server.http.post("/api/v1/jobs", json={"nodes": 3, "job": {"script": "x"}})
        assert "the pool has 2" in refusal.json()["detail"]


@pytest.mark.parametrize("wanted", [{"nodes": 2}, {"hosts": POOL}])
async def test_a_queued_job_outlasts_a_server_that_has_no_pool(bench, wanted):
    async with bench.server(POOL) as server:
        first, second = [await server.submit(**wanted) for _ in range(2)]
        await server.wait(first, ["running"])
    async with bench.server() as server:
        await asyncio.sleep(60)
        report = await server.service.report(second)
        assert report["state"] == "queued" and "--pool" in report["warnings"][0]["message"]
    async with bench.server(POOL) as server:
        finish(bench, first)
        await server.wait(second, ["running"])


async def test_a_dead_pool_node_fails_no_job_and_is_used_again_once_it_answers(bench):
    bench.cluster.cut.add("n1")
    bench.exits_after(1)
    async with bench.server(POOL) as server:
        both, *singles = [await server.submit(nodes=nodes) for nodes in (2, 1, 1, 1)]
        assert [(await server.wait(job))["state"] for job in singles] == ["succeeded"] * 3
        assert (await server.health())["n1"] == "bad" and (await server.service.report(both))["state"] == "queued"
        bench.cluster.plug("n1")
        assert (await server.wait(both))["state"] == "succeeded"
        await asyncio.sleep(20)
        assert await server.health() == {"n1": "idle", "n2": "idle"}


async def test_an_idle_node_that_is_back_loses_its_mark_with_no_job_to_show_it(bench):
    bench.cluster.cut.add("n1")
    async with bench.server(POOL) as server:
        await server.wait(await server.submit(nodes=1), ["running"])
        await asyncio.sleep(100)
        assert (await server.health())["n1"] == "bad"
        bench.cluster.plug("n1")
        await asyncio.sleep(20)
        assert (await server.health())["n1"] == "idle"


async def test_the_queue_waits_for_an_offline_head_but_not_for_ever(bench):
    bench.cluster.cut.add("head")
    bench.exits_after(1)
    async with bench.server(POOL) as server:
        impatient, patient = [await server.submit(nodes=1, start_timeout=limit) for limit in (60, 600)]
        assert (await server.wait(impatient))["cause"]["kind"] == "launch"
        assert "bad" not in (await server.health()).values()
        bench.cluster.plug("head")
        assert (await server.wait(patient))["state"] == "succeeded"


async def test_while_the_disk_hangs_requests_fail_and_jobs_run_on(bench):
    async with bench.server(POOL) as server:
        job, queued = [await server.submit(nodes=2, lease=5) for _ in range(2)]
        await server.wait(job, ["running"])
        bench.hang_disk()
        for route in (
            "/metrics",
            "/api/v1/nodes",
            "/api/v1/jobs",
            f"/api/v1/jobs/{job}/logs",
            f"/api/v1/jobs/{'0' * 12}",
        ):
            response = await asyncio.wait_for(server.http.get(route), 5)
            assert response.status_code == 503 and "does not answer" in response.json()["detail"]
        assert (await server.http.post("/api/v1/jobs", json={"nodes": 1, "job": {"script": "x"}})).status_code == 503
        await asyncio.sleep(300)
        assert (await server.http.get(f"/api/v1/jobs/{job}")).json()["state"] == "running"
        finish(bench, job)
        assert (await server.wait(job))["state"] == "succeeded"
        await server.wait(queued, ["running"])
        bench.mend_disk()
        await bench.until(lambda: job not in server.service.runners)
        listed = (await server.http.get("/api/v1/jobs")).json()["jobs"]
        assert [entry["state"] for entry in listed] == ["running", "succeeded"]
        assert (await server.service.store.report(job))["state"] == "succeeded"


@pytest.mark.parametrize("which", [0, 1], ids=["running", "queued"])
async def test_a_cancel_is_acknowledged_only_once_a_later_server_would_know_of_it(bench, which):
    async with bench.server(POOL) as server:
        jobs = [await server.submit(nodes=2, restart={"max": 1}) for _ in range(2)]
        await server.wait(jobs[0], ["running"])
        bench.hang_disk()
        for _ in range(2):
            refusal = await server.http.post(f"/api/v1/jobs/{jobs[which]}/cancel")
            assert refusal.status_code == 503 and "cancel once more" in refusal.json()["detail"]
            assert (await server.wait(jobs[which]))["state"] == "cancelled"
        bench.mend_disk()
        await asyncio.sleep(10)
        assert (await server.http.post(f"/api/v1/jobs/{jobs[which]}/cancel")).json()["state"] == "cancelled"
    async with bench.server(POOL) as server:
        assert (await server.service.report(jobs[which]))["state"] == "cancelled"


async def test_a_job_is_adopted_although_its_start_was_never_stored(bench):
    async with bench.server() as server:
        job = await server.submit("n[1-2] slots=1")
        server.service.runners[job].journal.save = lambda *_: None  # as on a disk that is full or hung
        await server.wait(job, ["running"])
    async with bench.server() as server:
        await server.wait(job, ["running", "failed"])
        finish(bench, job)
        assert (await server.wait(job))["state"] == "succeeded" and len(bench.cluster.starts) == 2


async def test_a_submit_that_was_refused_for_a_hung_disk_leaves_no_job(bench):
    async with bench.server(POOL) as server:
        bench.hang_disk()
        assert (await server.http.post("/api/v1/jobs", json={"nodes": 1, "job": {"script": "x"}})).status_code == 503
        bench.mend_disk()
        await asyncio.sleep(10)
        assert await server.service.store.disk.run(bench.home.job_ids) == []


async def test_readers_of_logs_take_turns_and_none_waits_on_for_a_hung_disk(bench):
    async with bench.server() as server:
        job = await server.submit("n1 slots=1")
        await server.wait(job, ["running"])
        store, report = server.service.store, await server.service.report(job)
        texts = [await store.open_output(report, None, View(), 0) for _ in range(50)]
        bench.hang_disk()
        began = bench.clock.now
        errors = await asyncio.gather(*(store.read_output(text, 100) for text in texts), return_exceptions=True)
        assert all(isinstance(error, DiskHangs) for error in errors)
        assert bench.clock.now - began < 5 and len(bench.clock.blocked) < 10
        bench.mend_disk()
        await asyncio.sleep(1)


@pytest.mark.parametrize("restart_after", [1, 4])
async def test_a_restart_while_the_victim_is_blamed_still_finds_the_culprit(bench, restart_after):
    bench.cluster.stop_takes = lambda agent, rank: 100
    async with bench.server() as server:
        job = await server.submit("n[1-2] slots=1")
        await server.wait(job, ["running"])
        bench.cluster.agent("n1").exit(0, 1, PEER_CLOSED)
        await asyncio.sleep(restart_after)
        cause = (await server.service.report(job))["cause"]
        assert (cause and cause["ranks"]) == ([0] if restart_after == 4 else None)
    async with bench.server() as server:
        await asyncio.sleep(5)
        bench.cluster.agent("n2").exit(1, 1, ("KeyError", "k"))
        assert (await server.wait(job))["cause"]["message"] == "rank 1 on n2 raised KeyError: k"


async def test_a_verdict_outlasts_the_agents_that_it_came_from(bench):
    bench.cluster.stop_takes = lambda agent, rank: 100
    async with bench.server() as server:
        job = await server.submit("n[1-2] slots=1")
        await server.wait(job, ["running"])
        bench.cluster.agent("n2").exit(1, 1, ("KeyError", "k"))
        await asyncio.sleep(1)
    await asyncio.sleep(1000)
    async with bench.server() as server:
        assert (await server.wait(job))["cause"]["message"] == "rank 1 on n2 raised KeyError: k"
