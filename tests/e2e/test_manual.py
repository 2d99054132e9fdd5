"""The manual's examples and links. tests/manual.py explains the examples' labels."""

import importlib
import re
import shlex
import shutil
import socket
import subprocess

import pytest

from raccoon.cli.raccoon import SUBCOMMANDS
from raccoon.config.loading import read_settings
from tests import manual
from tests.harness import ROOT, need

# Blocks that the labels do not cover, by their first words.
EXCEPTIONS = {
    "snakemake --executor": "run by tests/interop/test_workflow_tools.py",
    "from dask.distributed": "run by tests/interop/test_workflow_tools.py",
    "#!/usr/bin/env python3": "run below, as the site's filter",
    "03/03/2025 11:06:40;Q": "read below, by raccoon acct",
    "location /cluster/": "nginx's own settings",
    "job 34 waits": "made-up output",
    "cmsubmit, cmstat ──": "a diagram",
}
# The tests may run as root, so a block that lacks its label must not reach the real machine.
BEYOND_AN_INSTANCE = re.compile(r"\b(sudo|apt|pipx?|systemctl|nft|ssh)\b|\btools[/.]|/(etc|opt|srv|usr|var)/")
UP = "raccoon up --nodes 8 --cpus 2\n"
TRACE = """
printf '%s\\n' '; MaxProcs: 4' '1 0 0 60 2 -1 -1 2 600 -1 1 7 3 -1 2 -1 -1 -1' > last-year.swf
gzip < last-year.swf > KTH-SP2-1996.swf.gz
echo 'order: fairshare' > proposed.yaml
"""
# What a page takes its reader to have. Any other page gets UP.
GIVEN = {
    "README.md": "",
    "installing.md": "",
    "using.md": UP + "ln -s /bin/true sweep; ln -s /bin/true summarise",
    "migrating.md": UP
    + """
        printf '%s\\n' '#!/bin/sh' '#PBS -l nodes=2:ppn=2' hostname > job.sh
        printf '%s\\n' '#!/bin/sh' '#SBATCH --qos regular' '#SBATCH --time 2h' > old.sh
    """,
    "workflow-tools.md": "",
    "scheduling.md": UP + TRACE,
    "policy.md": f"""
        echo 'projects: {{ocean: {{hours_30d: 100000}}}}' > "$RACCOON_HOME/raccoon.yaml"
        {UP + TRACE}
        python -c 'from raccoon.client import Client
for _ in range(12): Client().submit(["true"], processors=1, wall_seconds=60, begin_at=2**32)'
    """,
    "accounting.md": UP
    + """
        cmsubmit --wait -p 1 -t 1 true
        until grep -qs ';E;' "$RACCOON_HOME"/logs/accounting/*; do sleep 0.05; done
        mkdir torque; cp -r "$RACCOON_HOME/logs/accounting" torque
    """,
    "settings.md": UP
    + "mkdir trial; printf '%s\\n' 'sheduler: maui' nodes: '  - names: n[0-3]' '  - names: n3' > trial/raccoon.yaml",
}
# What a page's examples must print, beyond what it shows.
PRINTED = {
    "README.md": rf"(?ms)^{re.escape(socket.gethostname())}$.*^1 +bpsh .* completed",
    "apis.md": r"(?ms)\Acompleted .*^completed$",
}
EXAMPLES = [example for page in manual.PAGES for example in manual.examples(page)]


def is_exception(example):
    return example.text.lstrip().startswith(tuple(EXCEPTIONS))


def labelled(*labels):
    return [example for example in EXAMPLES if example.label in labels and not is_exception(example)]


def starting(words):
    (example,) = (example for example in EXAMPLES if example.text.lstrip().startswith(words))
    return example.text


def parser_for(words):
    """The parser of the Raccoon command that these words start with, if any, and the words that it gets."""
    name = words[0].removeprefix("/opt/raccoon/bin/")
    if name == "raccoon" and words[1:] and not words[1].startswith("-"):
        assert words[1] in SUBCOMMANDS, words
        name, words = f"admin.{words[1]}", words[1:]
    elif not re.fullmatch("raccoon|cm(submit|stat|cancel|alter)|bp(sh|stat|cp)", name):
        return None, []
    return importlib.import_module(f"raccoon.cli.{name}").build_parser(), words[1:]


def test_every_block_is_covered():
    assert [example for example in EXAMPLES if example.label not in manual.LABELS and not is_exception(example)] == []
    assert all(map(starting, EXCEPTIONS))


@pytest.mark.parametrize("page", sorted({example.page for example in labelled(*manual.PRIVATE)}))
def test_the_examples_run_on_a_private_instance(site, page):
    examples = [example for example in labelled(*manual.PRIVATE) if example.page == page]
    assert [e for e in examples if e.language != "python" and BEYOND_AN_INSTANCE.search(e.text)] == [], "label these"
    site.run("bash", "-ec", GIVEN.get(page, UP))
    printed = "".join(example.run(site) for example in examples)
    assert re.search(PRINTED.get(page, ""), printed), printed


@pytest.mark.parametrize("example", labelled("yaml", "yaml root"), ids=lambda example: example.page)
def test_the_settings_are_valid_and_change_something(example, tmp_path):
    path = tmp_path / "raccoon.yaml"
    defaults = read_settings(path)
    path.write_text(example.text)
    assert read_settings(path) != defaults


def test_prometheus_accepts_its_settings(site):
    need(shutil.which("promtool"), "promtool")
    for example in labelled("yaml prometheus"):
        (site.work / "prometheus.yml").write_text(example.text)
        site.run("promtool", "check", "config", "prometheus.yml")


def test_the_filter_refuses_changes_and_accepts(site):
    program = site.work / "filter"
    program.write_text(starting("#!/usr/bin/env python3"))
    program.chmod(0o755)
    site.up(settings=f"filter: {{program: {program}, timeout: 1m}}\nqueues: {{batch: , long: }}\n")
    assert "cannot see /tmp" in site.run("cmsubmit", "-p1", "-t1", "-w", "/tmp", "true", status=1).stderr
    for time, queue in (("1h", "batch"), ("13h", "long")):
        assert site.job(site.submit("-p1", "-t", time, "-w", "/", "--hold", "true"))["queue"] == queue


def test_the_lines_of_the_accounting_log_are_well_formed(site):
    report = site.json("raccoon", "acct", "--by", "record", "--from", "-", input=starting("03/03/2025"))
    assert ([record["type"] for record in report["records"]], report["damaged_lines"]) == (["Q", "D"], 0)


@pytest.mark.parametrize("page", manual.PAGES)
def test_shell_examples_parse_and_name_files_that_exist(page):
    shells = [example for example in manual.examples(page) if example.language in ("sh", "console")]
    for script, _ in (step for example in shells for step in example.steps()):
        subprocess.run(["bash", "-n", "-c", script], check=True)
        for words in manual.simple_commands(script):
            assert all((ROOT / word).exists() for word in words if word.startswith(("tools/", "conf/"))), words
            parser, arguments = parser_for(words)
            if parser:
                _, left = parser.parse_known_args(arguments)
                # bpsh takes its nodes and its command from what its parser leaves.
                assert not left or (parser.prog == "bpsh" and not left[0].startswith("-")), words


@pytest.mark.parametrize("page", manual.PAGES)
def test_commands_in_the_text_have_the_flags_that_they_are_given(page):
    for words in map(str.split, manual.code_spans(page)):
        parser, arguments = parser_for(words)
        flags = re.findall(r"(?<![\w-])--?[A-Za-z][\w-]*", shlex.join(arguments))
        assert [flag for flag in flags if flag not in parser._option_string_actions] == [], words


@pytest.mark.parametrize("page", manual.PAGES)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for link in (link for link in manual.links(page) if "://" not in link):
        file, _, anchor = link.partition("#")
        target = manual.PAGES[page].parent / (file or page)
        assert target.exists() and (not anchor or anchor in manual.anchors(target)), link


def test_the_readme_lists_every_page():
    assert {f"docs/{page}" for page in manual.PAGES} - set(manual.links("README.md")) == {"docs/README.md"}
