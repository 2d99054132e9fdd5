"""Raccoon as users install it, in an environment that has neither the checkout nor the test tools."""

import shutil
import subprocess
import sys

import pytest

from tests.harness import BIN, ROOT, need

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    built = subprocess.run([*PIP, "wheel", "--no-deps", "-w", folder, ROOT], capture_output=True, text=True)
    need("No matching distribution" not in built.stderr, "a package index")
    assert built.returncode == 0, built.stderr
    return next(folder.glob("*.whl"))


@pytest.fixture
def git_url(wheel, tmp_path):
    """Of a repository that holds the tree as it is now, committed or not."""
    need(shutil.which("git"), "git")
    repository = tmp_path / "raccoon.git"
    subprocess.run(["git", "init", "--quiet", "--bare", repository], check=True)
    git = ["git", f"--git-dir={repository}", f"--work-tree={ROOT}"]
    subprocess.run([*git, "add", "--all"], check=True, cwd=ROOT)
    author = ["-c", "user.name=test", "-c", "user.email=test@lab.example", "-c", "commit.gpgsign=false"]
    subprocess.run([*git, *author, "commit", "--quiet", "--no-verify", "--message=All"], check=True, cwd=ROOT)
    return f"git+{repository.as_uri()}"


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    return folder / "bin"


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_an_installed_raccoon_runs_the_main_job(site, environment, source, request):
    pip = [*PIP, "--python", environment / "python"]
    subprocess.run([*pip, "uninstall", "--yes", "raccoon"], check=True, capture_output=True)
    subprocess.run([*pip, "install", "--no-compile", request.getfixturevalue(source)], check=True)
    site.env["PATH"] = site.env["PATH"].replace(str(BIN), str(environment))
    assert site.run("python", "-c", "import raccoon; print(raccoon.__file__)").stdout.startswith(
        str(environment.parent)
    )
    job_id = site.up().submit("-p", "1", "-t", "10", "bpsh", "echo", "hello")
    assert site.output(job_id) == "hello\n"
    assert "pbs_jobfile" in site.run("raccoon", "acct", "--schema").stdout


def test_the_quickstart_shows_output_queue_and_metrics_and_can_be_repeated(site):
    tools = shutil.copytree(ROOT / "tools", site.work / "tools")
    # The suite's own environment was made by the real tools/setup.
    (tools / "setup").write_text(f"#!/bin/sh\necho '{BIN}'\n")
    for job_id in (1, 2):
        shown = site.run(tools / "quickstart").stdout
        for part in (f"Hello from job {job_id} on node ", " completed ", "<GANGLIA_XML", '"load_one"', " down\n"):
            assert part in shown
