"""The administrator's pages, followed to the letter on bare machines. Only systemctl is a stand-in."""

import os
import shutil
import sys

import pytest

from tests import manual
from tests.harness import ROOT, Site, need
from tests.maui import maui_prefix
from tools import cluster as namespaces

# An example can write only to layers in memory, which are gone with the machine.
BARE_SYSTEM = f"""
for folder in /etc /opt /srv /usr/local /var/lib; do
    layer=/run/layers$folder
    mkdir -p $layer/upper $layer/work
    mount -t overlay -o lowerdir=$folder,upperdir=$layer/upper,workdir=$layer/work overlay $folder
done
for entry in {" ".join(namespaces.OWN_IN_ETC)}; do mount --bind $entry /etc/$entry; done
mount -o remount,bind,ro /
ln -s {sys.prefix} /opt/raccoon
install {ROOT}/tests/fixtures/systemctl /usr/local/sbin/
mkdir -p /etc/ssh/ssh_config.d /etc/ssh/sshd_config.d /etc/systemd/system
"""
FOLLOWED = {"installing.md", "administration.md", "scheduling.md", "backup.md", "ganglia.md", "maui.md", "cluster.md"}


class Shell(Site):
    """A new login, with no RACCOON_HOME and only the path that the manual has set up."""

    def __init__(self, machines, user, host):
        self.work, self.env = machines.folder / user, {"PATH": namespaces.PATH, "LANG": "C.UTF-8"}
        variables = ["PATH=/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin", "BASH_ENV=/etc/profile.d/raccoon.sh"]
        variables.append(f"LOGS={machines.folder}/logs")
        self.prefix = [*machines.hosts[host].prefix(user, "{cwd}"), "env", "-u", "RACCOON_HOME", *variables]

    def sh(self, script, **options):
        return self.run("bash", "-ec", script, **options)


class BareMachines(namespaces.Machines):
    def install(self, *nodes):
        self.nodes = nodes
        (self.folder / "root" / "conf").symlink_to(ROOT / "conf")
        for name in ("master", *nodes):
            self.hosts[name].write("ssh/ssh_config", "Include /etc/ssh/ssh_config.d/*.conf")
            self.hosts[name].write("ssh/sshd_config", "Include /etc/ssh/sshd_config.d/*.conf", *namespaces.SSHD_BASICS)
            self.boot(name)
            self.shell("root", name).sh(BARE_SYSTEM, cwd=self.hosts[name].etc)
        self.follow("installing.md")

    def shell(self, user="root", host="master"):
        return Shell(self, user, host)

    def add_account(self, name):
        self.shell().sh(f"echo {name}:*:999:999::/:/bin/sh >> /etc/passwd; echo {name}:x:999: >> /etc/group")

    def follow(self, page):
        """Returns what the page's examples printed."""
        hosts = {"sh nodes": self.nodes, "sh machines": ["master", *self.nodes]}
        transcript = ""
        for example in manual.examples(page):
            if example.label == "yaml root":
                self.shell().sh("mkdir -p /etc/raccoon; cat > /etc/raccoon/raccoon.yaml", input=example.text)
            elif example.label in manual.ON_MACHINES:
                for host in hosts.get(example.label, ["master"]):
                    transcript += example.run(self.shell("ann" if example.label == "sh user" else "root", host))
        return transcript


@pytest.fixture
def machines():
    need(not (missing := namespaces.lacks()), missing)
    installed = any(map(os.path.lexists, ("/opt/raccoon", "/etc/raccoon", "/var/lib/raccoon")))
    need(not installed, "a machine where Raccoon is not installed for everyone")
    with BareMachines() as machines:
        yield machines
        print(logs := machines.logs())
        assert "Traceback" not in logs


def test_every_page_with_such_examples_is_followed_here():
    pages = {page for page in manual.PAGES if any(e.label in manual.ON_MACHINES for e in manual.examples(page))}
    assert pages == FOLLOWED


def test_one_machine_is_set_up_backed_up_restored_and_given_a_gmetad(machines):
    need(shutil.which("gmetad", path=namespaces.PATH), "gmetad")
    machines.install()
    root = machines.shell()
    machines.follow("administration.md")
    assert (machines.folder / "ann" / "bpsh.o1").read_text() == "master\n"
    assert "new switch" in machines.follow("scheduling.md")

    root.sh("raccoon backup /srv/backup/raccoon-2026-01-31")
    assert "restored /var/lib/raccoon" in machines.follow("backup.md")
    assert root.sh("cmstat --outcome 1").stdout == "success\n"

    machines.add_account("ganglia")
    root.sh("mkdir -p /var/lib/ganglia/rrds; mount -t tmpfs -o uid=ganglia,mode=755 tmpfs /var/lib/ganglia/rrds")
    machines.follow("ganglia.md")
    assert "<GANGLIA_XML" in root.sh("cat < /dev/tcp/127.0.0.1/8649").stdout
    assert " 127.0.0.1:8649\n" in root.sh("cat /etc/ganglia/gmetad.conf").stdout


def test_maui_starts_a_job(machines):
    prefix = maui_prefix()
    machines.install()
    machines.follow("administration.md")
    machines.add_account("maui")
    machines.shell().sh(f"""
        mkdir -p /run/maui/{{log,spool,stats}} /usr/local/maui
        cp -r {prefix}/bin {prefix}/sbin /run/maui
        chown maui /run/maui /run/maui/{{log,spool,stats}}
        mount --bind /run/maui /usr/local/maui
        echo 'export MAUIHOMEDIR=/usr/local/maui' >> /etc/profile.d/raccoon.sh
    """)
    assert "scheduler maui" in machines.follow("maui.md")
    assert (machines.folder / "ann" / "hostname.o2").read_text() == "master\n"


def test_bare_machines_become_a_cluster_that_runs_an_mpi_job(machines):
    need(shutil.which("mpicc"), "an MPI library")
    machines.install(*namespaces.NODES)
    shutil.copy(ROOT / "tests" / "allreduce.c", machines.folder / "ann")
    for name in machines.hosts:
        machines.shell("root", name).sh("systemctl start ssh")
    printed = machines.follow("cluster.md")
    assert "ok       n[0-2]: SSH, the node daemon" in printed and "host-based" not in printed
    assert all(f"{name} {name} 6 " in printed for name in namespaces.NODES), printed

    ann = machines.shell("ann")
    assert "you have no job on this node" in ann.sh("ssh n0 true", status=255).stderr
    assert "the nodes were not checked" in ann.sh("raccoon check").stdout
    assert machines.shell("ann", "n1").sh("cmstat --outcome 1").stdout == "success\n"
