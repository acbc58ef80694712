import json

import pytest

from lab.site import REPOSITORY
from orch.inputs import jobfile
from orch.model.spec import JobSpec
from orch.model.text import InputError, decode

CLEAN = "# café\nscript: train.py\nargs: [--lr, 3e-4]\nhang:\n  warn_after: 1m\n"


def read(data, *overrides):
    return jobfile.parse(
        decode(data if isinstance(data, bytes) else data.encode(), "job"), "job", overrides, ["n1", "a.b"]
    )


def test_scalars_stay_as_typed():
    spec = read("script: x\nname: 007\nargs: [1.10, 010, no, 1e3, null, ~, '', 12:30]\nenv: {A: on, B: 0x10, C: }")
    assert spec.args == ["1.10", "010", "no", "1e3", "null", "~", "", "12:30"]
    assert (spec.name, spec.env) == ("007", {"A": "on", "B": "0x10", "C": ""})
    assert read(json.dumps({"script": "x", "args": [1.5, True, "🚀"]}, indent="\t")).args == ["1.5", "true", "🚀"]


@pytest.mark.parametrize(("text", "seconds"), [("500ms", 0.5), ("30s", 30), ("10m", 600), ("2h", 7200), ("1.5", 1.5)])
def test_durations(text, seconds):
    assert read(f"script: x\ngrace: {text}").grace == seconds


def test_defaults_nulls_and_merges():
    spec = read("script: x\nenv:\ntimeout: null\nhosts:\n  n1: &a {env: {X: 1}}\n  a.b: {<<: *a, python: p}")
    assert (spec.grace, spec.node_timeout, spec.hang.warn_after, spec.timeout, spec.env) == (30, 30, 120, None, {})
    assert spec.hosts["a.b"].env == {"X": "1"}
    assert (spec.lease_seconds(attached=False), read("script: x\nnode_timeout: 5").lease_seconds(False)) == (120, 5)
    assert read("script: x\nhang: {warn_after: null}").hang.warn_after is None


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.replace(" ", "\u00a0"),
        CLEAN.replace(" ", "\u00a0").encode("cp1252"),
        f"---\n{CLEAN}...\n",
        *(CLEAN.encode(name) for name in ("utf-16", "utf-16-le", "utf-32", "cp1252")),
    ],
)
def test_saved_otherwise(data):
    assert read(data) == read(CLEAN)


def test_a_quoted_no_break_space_and_an_emojis_joiner_are_kept():
    assert read("script: x\nname: \U0001f469\u200d\U0001f52c").name == "\U0001f469\u200d\U0001f52c"
    assert read('script: x\nargs: ["1\u00a0km"]').args == ["1\u00a0km"]


BOMB = "script: x\na0: &a0 [x, x, x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("script: x\ngrase: 3s", "job:2: unknown key 'grase'; did you mean 'grace'"),
        ("scirpt: x", "job:1: unknown key 'scirpt'; did you mean 'script'"),
        ("script: x\nrestart:\n  maxx: 3", "job:3: unknown key 'maxx'; did you mean 'max'"),
        ("script: x\nhosts:\n  n1:\n    pyton: p", "job:4: .*did you mean 'python'"),
        ("script: x\nhosts:\n  n11: {}", "job:3: hosts: 'n11' is not in the hostfile; did you mean n1"),
        ("script: x\ngrace: soon", "job:2: grace: write it as in 500ms"),
        ("script: x\ngrace: -1", "job:2: grace"),
        ("script: x\nstop_signal: HALT", "job:2: stop_signal: name a signal"),
        ("script: x\nmaster_port: 70000", "job:2: master_port: it must be less"),
        ("script: x\nargs: --lr 3", r"job:2: args: it must be a list, as in \[a, b\]"),
        ("script: x\nenv:\n  A: [s3cret]", "job:3: env.A: it must be one value"),
        ("script: x\nenv:\n  - A=s3cret", "job:2: env: it must be a mapping"),
        ("script: x\nenv: {A=s3cret}", "job:2: env.A: a variable's name cannot hold"),
        ("script: x\nenv: {A: 's3cret}", "job:[23]: this is not valid YAML"),
        ("script: x\nmodule: y", "job:1: script and module are given; give exactly one"),
        ("name: x", "nothing to run"),
        ("script: x\nscript: y", "job:2: 'script' is already on line 1"),
        ("script: x\nhang:\n\tdeadlock: warn", "job:3: .*indent with spaces"),
        ("script: x\nargs: [*py]", "job:2: .*put quotes"),
        ("script: x\n---\nscript: y", "job:2: a second document"),
        ("script: x\nargs: [a\u00a0b]", "job:2: a no-break"),
        ("script: x\nname: café".encode("cp1252"), "job:2: this line is not UTF-8"),
        ("```yaml\nscript: x\n```", "job:1: .*remove the ``` lines"),
        ("", "job:1: a job file is a mapping"),
        (BOMB, "job:\\d+: with its aliases expanded the job is too large"),
        ("script: x\nargs: " + "[" * 30 + "]" * 30, "job:2: this is nested too deeply"),
        ("script: x\nargs: " + "[" * 100_000, "job:2: .*nest"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_errors(text, message):
    with pytest.raises(InputError, match=message) as error:
        read(text)
    assert "s3cret" not in str(error.value)


def test_set():
    spec = read(CLEAN, "restart.max=3", "args=[a, 1.10]", "env.J={x: 1}", "hosts.a.b.env.K=010", "hang.warn_after=null")
    assert (spec.restart.max, spec.args, spec.env, spec.hang.warn_after) == (3, ["a", "1.10"], {"J": "{x: 1}"}, None)
    assert spec.hosts["a.b"].env == {"K": "010"}
    for override, message in [("restart.mx=3", "--set restart.mx: .*'max'"), ("grace", "write KEY=VALUE")]:
        with pytest.raises(InputError, match=message):
            read(CLEAN, override)


def test_the_published_schema_is_current_and_every_key_is_documented():
    assert json.loads((REPOSITORY / "docs/job.schema.json").read_text()) == JobSpec.model_json_schema()
    manual = (REPOSITORY / "docs/job-file.md").read_text()
    assert [key for key in JobSpec.model_fields if f"`{key}" not in manual] == []
