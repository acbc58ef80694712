import pytest

from orch.inputs import envfile
from orch.model.text import InputError, decode
from orch_agent.launch.environment import expand


def read(data):
    env = {"HOME": "/home/a", "LIBS": "/lib"}
    for entry in envfile.parse(decode(data if isinstance(data, bytes) else data.encode(), "env"), "env"):
        env[entry.name] = expand(entry.parts, env)
    return env


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("A=/opt/x:$LIBS", "/opt/x:/lib"),
        ('B=/b\nA="${B}:$LIBS"', "/b:/lib"),
        ("A=~/.models:~/b:a~", "/home/a/.models:/home/a/b:a~"),
        ('A="~/x"', "~/x"),
        ("A=${UNSET:-fallback}$UNSET", "fallback"),
        ("A=$(echo $HOME) `id $HOME`", "$(echo $HOME) `id $HOME`"),
        ("export A='$HOME # kept'", "$HOME # kept"),
        (r'A="say \"hi\" \$5"', 'say "hi" $5'),
        ("# comment\n\n  A = b  # comment", "b"),
        ("A=b#c", "b#c"),
        ("A=x=y==", "x=y=="),
        ("A=", ""),
        ("A= # none", ""),
        (r'A={"k": [1, "a #b", "\"\\"]}', r'{"k": [1, "a #b", "\"\\"]}'),
        ("A=(a b)", "(a b)"),
        ("A=it's", "it's"),
        ("A=1\nA=2$A", "21"),
        ("A=" + "v" * 15_000, "v" * 15_000),
        ("\ufeffA=é\r\n", "é"),
        ("export\u00a0A=b\u00a0", "b"),
        ('# a b\nA="1\u00a0km"', "1\u00a0km"),
        ("A=é\n".encode("utf-16"), "é"),
        ("# é\nA=b".encode("cp1252"), "b"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_values(text, value):
    assert read(text)["A"] == value


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"s3cret", "not NAME=value"),
        (b'A="s3cret', "not closed"),
        (b"A=s3cret\xe9", "not UTF-8"),
        ("A=s3cret\u00a0x".encode(), "no-break"),
        (b"A=s3cret" + b"x" * 200_000, "longer than"),
    ],
    ids=range(5),
)
def test_errors_give_the_line_and_never_the_value(line, cause):
    with pytest.raises(InputError, match=f"^env:2: .*{cause}") as error:
        read(b"OK=1\n" + line)
    assert "s3cret" not in str(error.value)
