"""Man pages and completion, as man and bash read them; and the links and examples in the manual."""

import re
import shlex
import shutil
import socket
import tomllib

import pytest

from raccoon.cli.raccoon import SUBCOMMANDS
from tests.harness import ROOT, Site, need

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("manual"))
    site.run("raccoon", "manual", site.work)
    return site


def test_every_command_has_a_man_page(written):
    need(shutil.which("man"), "man")
    names = {*COMMANDS, *(f"raccoon-{name}" for name in SUBCOMMANDS)} - {"supermon_cm_server"}
    assert {path.stem for path in written.work.glob("share/man/man1/*")} == names
    page = written.run("man", "--warnings", "-M", "share/man", "cmsubmit", env={"MANWIDTH": "200"})
    assert page.stderr == ""
    assert "cmsubmit - Submit a job" in page.stdout
    assert re.search(r"-t TIME\s+time limit", page.stdout)
    assert "cmsubmit -p 8 -t 2h mpirun ./a.out" in page.stdout


@pytest.mark.parametrize(
    ("typed", "offered"), [("cmsubmit --dr", "--dry-run"), ("raccoon stat", "status"), ("raccoon up --no", "--nodes")]
)
def test_bash_completes_commands_and_flags(written, typed, offered):
    words = typed.split()
    script = f"""
        . share/bash-completion/completions/{words[0]}
        COMP_WORDS=({typed}) COMP_CWORD={len(words) - 1}
        $(complete -p {words[0]} | sed 's/.*-F \\([^ ]*\\).*/\\1/')
        echo "${{COMPREPLY[@]}}"
    """
    assert written.run("bash", "-c", script).stdout.split() == [offered]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file(page):
    targets = re.findall(r"\]\(([^)#:]+)[^):]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_example_runs(site):
    block = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    printed = site.run("sh", "-ec", block).stdout
    assert printed.startswith(f"{socket.gethostname()}\n")
    assert re.search(r"^1 +bpsh .* completed", printed, re.M)


def test_the_examples_for_users_run(site):
    for name in ("myprog", "sweep", "summarise"):
        (site.work / name).symlink_to("/bin/true")
    site.env["PATH"] += f":{site.work}"
    site.up()
    ids = {}
    for block in re.findall(r"```console\n(.*?)```", (ROOT / "docs" / "using.md").read_text(), re.S):
        for command, shown_id in re.findall(r"^\$ (.*)\n(?:(\d+)\n)?", block, re.M):
            for shown, real in ids.items():
                command = re.sub(rf"(?<![\d-]){shown}\b", real, command)
            output = site.run(*shlex.split(command, comments=True)).stdout
            if shown_id:
                ids[shown_id] = output.strip()
                site.run("cmstat", "--wait", ids[shown_id])
    assert len(ids) == 3
