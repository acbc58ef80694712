"""The manual: the guide's commands do what it shows, and no link is broken.

The guide's own Markdown is the script of the test. A block whose first line is `# NAME` is saved as that file, the
commands of a console block are run, and an sh block, which sets up real machines, is left out. A command must exit with
0, unless the guide follows it with `echo $?`.
"""

import re
import shutil
import signal
from dataclasses import dataclass, field

import pytest

from lab.cluster import wait_for
from lab.site import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# These look at jobs that are still on their way, so they are repeated until they show what the guide does.
LOOKS = ("orch ls", "orch stacks")
VARYING = {
    "ID": r"\b[0-9a-f]{12}\b",
    "TIME": r"\b[\d.]+ (s|min)\b",
    "ADDRESS": r"127\.0\.0\.1:(?!8470/)\d+",
    "NUMBER": r"\b\d+(\.\d+)+(\+\w+)?",  # losses, versions and addresses
}


@dataclass
class File:
    name: str
    text: str


@dataclass
class Step:
    command: str
    shown: list[str] = field(default_factory=list)
    status: int = 0


def read_guide():
    items = []
    for language, text in BLOCK.findall((REPOSITORY / "docs/guide.md").read_text()):
        if language == "console":
            for command, *shown in (part.splitlines() for part in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]):
                if command == "echo $?":
                    items[-1].status = int(shown[0])
                else:
                    items.append(Step(command, shown))
        elif language != "sh":
            name = re.match(r"# (\S+)\n", text)
            assert name, f"this block is neither commands nor a named file:\n{text}"
            items.append(File(name[1], text))
    return items


def stable(line):
    line = " ".join(line.split())
    for word, pattern in VARYING.items():
        line = re.sub(pattern, word, line)
    return line


def missing(step, command, site):
    """The lines of the guide that the command has not printed. Their order is left open, since ranks print at once."""
    printed = [stable(line) for line in command.out.replace(str(site.home), "/home/me").splitlines()]
    patterns = {line: ".*".join(map(re.escape, stable(line).split("…"))) for line in step.shown}
    return [
        line
        for line, pattern in patterns.items()
        if line not in ("…", "^C") and not any(re.fullmatch(pattern, each) for each in printed)
    ]


def play(step, site, folder):
    commands = []

    def start():
        commands.append(site.start("bash", "-ec", f"exec 2>&1; {step.command}", cwd=folder))
        return commands[-1]

    if "^C" in step.shown:
        command = start()
        wait_for(lambda: not missing(step, command, site) or not command.running, 120)
        assert command.running, f"`{step.command}` ended before Ctrl-C:\n{command.out}"
        command.signal(signal.SIGINT)
        command.finish()
    elif step.command.startswith(LOOKS):
        wait_for(lambda: start().finish().status == step.status and not missing(step, commands[-1], site), 120)
        commands[-1].finish(step.status)
    else:
        start().finish(step.status, seconds=300)
    print(f"$ {step.command}\n{commands[-1].out}")
    assert not missing(step, commands[-1], site), f"`{step.command}` does not print what the guide shows"


@pytest.mark.timeout(900)
def test_the_guide_does_what_it_shows(site):
    folder = site.home / "orch"
    shutil.copytree(REPOSITORY / "examples", folder / "examples")
    items = read_guide()
    assert any(isinstance(item, Step) for item in items)
    for item in items:
        if isinstance(item, File):
            (folder / item.name).write_text(item.text)
        elif item.command.startswith("cd "):
            folder /= item.command.removeprefix("cd ")
        else:
            play(item, site, folder)
    site.assert_empty()


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_in_the_manual_resolves():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in PAGES[0].read_text()] == []
