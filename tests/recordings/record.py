"""Records the snapshots behind real deadlock verdicts: PYTHONPATH=tests python tests/recordings/record.py"""

import json
import re
from pathlib import Path

from lab.site import Site

JOBS = {
    "ddp-uneven": ("train.py", "ddp", "uneven"),
    "deepspeed-uneven": ("train.py", "deepspeed", "uneven"),
    "cycle": ("broken.py", "cycle", 0),
    "lone-collective": ("broken.py", "lone-collective", 1),
    "destroyed": ("broken.py", "destroyed", 1),
}
RECORDING_ORCH = """
import json
from orch.cli.main import main
from orch.diagnose import deadlock
find = deadlock.find
def recording(evidence):
    with open("views.json", "w") as file:
        json.dump([view for _, view in sorted(evidence.views.items())], file)
    return find(evidence)
deadlock.find = recording
main()
"""

for name, (program, *args) in JOBS.items():
    with Site(2) as site:
        site.hostfile({"n1": 2, "n2": 1})
        site.job(program=program, args=args)
        site.start("python", "-c", RECORDING_ORCH, "submit", "hostfile", "job.yaml").finish(124)
        views = json.loads(re.sub(r'"/[^"]*/(site-packages|home)/', '"', (site.home / "views.json").read_text()))
        Path(__file__).with_name(f"{name}.json").write_text("[\n" + ",\n".join(map(json.dumps, views)) + "\n]\n")
