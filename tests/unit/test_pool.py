import random

from orch.inputs import hostfile, slurm
from orch.machines.pool import Pool, Request
from orch.model.hosts import Host


def test_no_slot_is_booked_twice_and_jobs_start_in_order():
    for seed in range(100):
        chance = random.Random(seed)
        pool, running, started = Pool(hostfile.parse("n[1-4] slots=4", "").hosts), {}, []
        for job in range(40):
            some = [Host(f"n{n}", range(chance.randint(1, 4))) for n in chance.sample(range(1, 5), 2)]
            pool.enqueue(
                job, chance.choice([Request(nodes=chance.randint(1, 4)), Request(hosts=some), Request(0, some, True)])
            )
            while running and (chance.random() < 0.4 or job == 39):
                done = chance.choice(list(running))
                del running[done]
                pool.release(done)
                running |= (admitted := dict(pool.admit()))
                started += admitted
            running |= (admitted := dict(pool.admit()))
            started += admitted
            slots = [(host.name, slot) for booked in running.values() for host in booked for slot in host.slots]
            assert len(slots) == len(set(slots))
        assert started == list(range(40))


def test_a_bad_node_is_used_only_by_a_job_that_needs_it():
    pool = Pool(hostfile.parse("n[1-2] slots=1", "").hosts)
    for job, nodes, expected in (("one", 1, ["n2"]), ("both", 2, ["n2", "n1"])):
        pool.enqueue(job, Request(nodes=nodes))
        assert [host.name for host in dict(pool.admit({"n1"}))[job]] == expected
        pool.release(job)


def test_slurm_slots_come_from_each_nodes_gpus_or_else_its_tasks():
    environ = {"SLURM_JOB_NODELIST": "a[01-02,05],b", "SLURM_TASKS_PER_NODE": "3(x3),1"}
    details = "     Nodes=a[01-02] CPU_IDs=0 Mem=0 GRES=gpu:h100:4(IDX:0-3)\n"
    details += "     Nodes=a05,b CPU_IDs=0 Mem=0 GRES=gpu:2(IDX:0,2)"
    for text, slots in ((details, [4, 4, 2, 2]), ("", [3, 3, 3, 1])):
        found = slurm.parse(environ, text).hosts
        assert [(host.name, len(host.slots)) for host in found] == list(
            zip(["a01", "a02", "a05", "b"], slots, strict=True)
        )
