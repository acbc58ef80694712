"""Runs torchrun's own `main` once for each row of a table, and pays for importing torch only once."""

import json
import os
import sys

from torch.distributed import run

for folder, words, variables in json.loads(sys.argv[1]):
    if not (child := os.fork()):
        os.chdir(folder)
        os.environ.update(variables, PWD=os.getcwd())
        run.main(words)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, words
