#!/usr/bin/env python3
"""A master and three nodes on this machine, each in its own namespaces, with real sshd and `raccoon node`.

    sudo .venv/bin/python tools/cluster.py                 a shell on the master, as the user ann
    sudo .venv/bin/python tools/cluster.py bpstat          one command there

It uses the SSH and PAM files of conf/. Its network leads nowhere else, the machine's own accounts and /etc are left
alone, and it is gone when the shell exits. The hosts share a folder; each has its own /tmp, /run and processes.
"""

import contextlib
import json
import os
import pathlib
import shlex
import shutil
import subprocess
import sys
import tempfile
import time

import psutil

ROOT = pathlib.Path(__file__).resolve().parent.parent
BIN = pathlib.Path(sys.executable).parent
HOME = "/run/raccoon"
NODES = ("n0", "n1", "n2")
ADDRESSES = {name: f"10.77.0.{index + 1}" for index, name in enumerate(("master", *NODES))}
# Each user has the group of its name, and ann is in physics too. ops is an administrator.
IDS = {"ann": 61001, "ben": 61002, "ops": 61003}
PHYSICS_GID = 61010
SETTINGS = "administrators: [ops]\nsupermon: {interval: 1s}\nnodes:\n  - {names: 'n[0-2]', cpus: 2}\n"
OWN_IN_ETC = ("passwd", "group", "hosts", "ssh", "pam.d")
SSHD_BASICS = ("UsePAM yes", "HostKey /etc/ssh/ssh_host_ed25519_key")
PROGRAMS = ("sshd", "ssh", "ssh-keygen", "ip", "nft", "unshare", "nsenter", "setpriv")
PATH = f"{BIN}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
_DEADLINE_SECONDS = 120


def lacks():
    """What this machine would need to raise the cluster."""
    missing = [program for program in PROGRAMS if not shutil.which(program, path=PATH)]
    if missing or os.geteuid() != 0:
        return ", ".join(missing) or "root"
    if subprocess.run(["unshare", "--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "true"]).returncode:
        return "the right to make namespaces"
    as_another = ["setpriv", f"--reuid={IDS['ann']}", sys.executable, "-Ic", "import raccoon"]
    return "a Python that other users can read" if subprocess.run(as_another, capture_output=True).returncode else None


def _wait(condition, what):
    deadline = time.monotonic() + _DEADLINE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what()}")
        time.sleep(0.05)


class Host:
    def __init__(self, name, folder):
        self.name, self._folder = name, folder
        self.etc = folder / "etc" / name
        self.key = self.etc / "ssh" / "ssh_host_ed25519_key"
        self._holder = None
        self._daemons = {}

    def write(self, name, *lines):
        """A file in this host's /etc, under one of OWN_IN_ETC."""
        (self.etc / name).parent.mkdir(parents=True, exist_ok=True)
        (self.etc / name).write_text("".join(f"{line}\n" for line in lines))

    def boot(self):
        kept = [path for path in (self._folder, ROOT, pathlib.Path(sys.prefix)) if path.is_relative_to("/tmp")]
        script = [
            f"hostname {self.name}; ip link set lo up",
            *(f"mount --bind {entry} /etc/{entry}" for entry in OWN_IN_ETC),
            *(f"exec {10 + index}<{shlex.quote(str(path))}" for index, path in enumerate(kept)),
            "for private in /tmp /run /dev/shm; do mount -t tmpfs tmpfs $private; done; chmod 755 /run",
            *(
                f"mkdir -p {quoted}; mount --no-canonicalize --bind /proc/self/fd/{10 + index} {quoted}"
                for index, quoted in enumerate(shlex.quote(str(path)) for path in kept)
            ),
            # MPI tells machines apart by this.
            "cat /proc/sys/kernel/random/uuid > /run/boot_id",
            "mount --bind /run/boot_id /proc/sys/kernel/random/boot_id",
            "if [ -d /dev/input ]; then mount -t tmpfs tmpfs /dev/input; fi",
            # As process 1, bash reaps orphans. The host lasts until its input closes.
            f"mkdir /run/sshd {HOME}; echo ready; read",
        ]
        namespaces = ["--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--mount-proc", "--kill-child"]
        self._holder = subprocess.Popen(
            ["unshare", *namespaces, "bash", "-ec", "\n".join(script)],
            cwd=self.etc,
            env={"PATH": PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        if self._holder.stdout.readline() != b"ready\n":
            raise RuntimeError(f"cannot make the namespaces of {self.name}")
        self.pid = psutil.Process(self._holder.pid).children()[0].pid
        self.root = pathlib.Path(f"/proc/{self.pid}/root")

    def prefix(self, user="root", cwd="/"):
        """The words that run the rest of a command on this host."""
        enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", "--ipc", "--pid"]
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"]
        variables = [f"HOME={self._folder / user}", f"USER={user}", f"RACCOON_HOME={HOME}", f"PATH={PATH}"]
        return [*enter, *become, "env", "-C", str(cwd), *variables]

    def sh(self, script):
        return subprocess.run([*self.prefix(), "sh", "-ec", script], env={"PATH": PATH}, check=True)

    def start(self, *words):
        with (self._folder / "logs" / f"{self.name}-{os.path.basename(words[0])}.log").open("ab") as log:
            self._daemons[words] = subprocess.Popen(
                [*self.prefix(), *words],
                env={"PATH": PATH, "LANG": "C.UTF-8"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def kill(self, *words):
        """Kill what `start` started, with signal 9."""
        daemon = self._daemons.pop(words)
        for child in psutil.Process(daemon.pid).children():
            child.kill()
        daemon.wait()

    def processes(self):
        """As the real machine sees them."""
        own, found = os.readlink(f"/proc/{self.pid}/ns/pid"), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{process.pid}/ns/pid") == own and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def power_off(self):
        if self._holder is not None:
            self._holder.communicate()
            for daemon in self._daemons.values():
                daemon.wait()
        self._holder, self._daemons = None, {}


class Machines:
    """Hosts with accounts, host keys and a network between them, on which nothing is set up or running."""

    def __init__(self):
        self.folder = pathlib.Path(tempfile.mkdtemp(prefix="raccoon-cluster-", dir="/tmp"))
        self.folder.chmod(0o755)
        self.hosts = {name: Host(name, self.folder) for name in ADDRESSES}
        self.master = self.hosts["master"]

    def __enter__(self):
        (self.folder / "logs").mkdir()
        self._write_accounts()
        for host in self.hosts.values():
            shutil.copytree("/etc/pam.d", host.etc / "pam.d")
            host.write("hosts", "127.0.0.1 localhost", *(f"{address} {name}" for name, address in ADDRESSES.items()))
            host.key.parent.mkdir()
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", host.key], check=True)
        return self

    def __exit__(self, *_):
        for host in self.hosts.values():
            host.power_off()
        shutil.rmtree(self.folder)

    def _write_accounts(self):
        (self.folder / "root").mkdir(mode=0o700)
        system = [line for line in pathlib.Path("/etc/passwd").read_text().splitlines() if line.startswith("sshd:")]
        passwd = [f"root:*:0:0::{self.folder}/root:/bin/bash", *system]
        group = ["root:x:0:", "tty:x:5:", f"physics:x:{PHYSICS_GID}:ann"]
        for user, number in IDS.items():
            (self.folder / user).mkdir()
            os.chown(self.folder / user, number, number)
            passwd.append(f"{user}:*:{number}:{number}::{self.folder / user}:/bin/bash")
            group.append(f"{user}:x:{number}:")
        for host in self.hosts.values():
            host.write("passwd", *passwd)
            host.write("group", *group)

    def boot(self, name):
        """The master comes first, since it holds the switch."""
        host = self.hosts[name]
        host.boot()
        if host is self.master:
            host.sh(f"ip link add lan type bridge; ip addr add {ADDRESSES[name]}/24 dev lan; ip link set lan up")
            return
        on_master = ["nsenter", f"--target={self.master.pid}", "--net", "sh", "-ec"]
        # The same hardware address after a reboot, as a real machine has.
        address = f"02:00:00:00:00:0{NODES.index(name)}"
        cable = f"ip link add {name} up master lan type veth peer eth0 address {address} netns {host.pid}"
        subprocess.run([*on_master, f"ip link del {name} 2>/dev/null || true; {cable}"], env={"PATH": PATH}, check=True)
        host.sh(f"ip addr add {ADDRESSES[name]}/24 dev eth0; ip link set eth0 up")

    def cut_off(self, name):
        """Drop every packet to and from a node, without a word to either side."""
        chains = (
            f"chain {hook} {{ type filter hook {hook} priority 0; {side} eth0 drop; }}"
            for hook, side in (("input", "iifname"), ("output", "oifname"))
        )
        self.hosts[name].sh("nft -f - <<END\ntable inet cut {\n" + "\n".join(chains) + "\n}\nEND")

    def reconnect(self, name):
        self.hosts[name].sh("nft flush ruleset")

    def logs(self):
        return "".join(f"== {path.name}\n{path.read_text(errors='replace')}" for path in self.folder.glob("logs/*"))


class Cluster(Machines):
    """The machines, with host-based SSH, the PAM check and Raccoon's daemons."""

    def up(self, settings=SETTINGS):
        """Returns once every node takes jobs."""
        self._set_up_logins()
        self.boot("master")
        self.master.start(shutil.which("sshd", path=PATH), "-De")
        for name in NODES:
            self.power_on(name)
        self.configure(settings)
        self.master.start("raccoon", "serve")
        _wait(lambda: self._states() == ["up"] * len(NODES), lambda: f"the nodes to come up\n{self.logs()}")
        return self

    def configure(self, settings):
        (self.master.root / HOME[1:] / "raccoon.yaml").write_text(settings)

    def _states(self):
        listing = subprocess.run([*self.master.prefix(), "raccoon", "nodes", "--json"], capture_output=True)
        return [node["state"] for node in json.loads(listing.stdout)["nodes"]] if listing.returncode == 0 else None

    def power_on(self, name):
        self.boot(name)
        host = self.hosts[name]
        host.sh(f"echo master > {HOME}/master")
        host.start(shutil.which("sshd", path=PATH), "-De")
        host.start("raccoon", "node")

    def _set_up_logins(self):
        (self.folder / "root" / ".shosts").write_text("master root\n")
        keys = [f"{name} {host.key.with_suffix('.pub').read_text().strip()}" for name, host in self.hosts.items()]
        admit = _conf("pam-raccoon").replace("/opt/raccoon/bin/", f"/usr/bin/env RACCOON_HOME={HOME} {BIN}/")
        pam = ["auth required pam_deny.so", "account required pam_unix.so", "session required pam_unix.so"]
        for host in self.hosts.values():
            host.write("ssh/ssh_known_hosts", *keys)
            host.write("ssh/shosts.equiv", *ADDRESSES)
            host.write("ssh/ssh_config", _conf("ssh-raccoon.conf"), "Host *", "KexAlgorithms curve25519-sha256")
            host.write("ssh/sshd_config", _conf("sshd-raccoon.conf"), *SSHD_BASICS)
            host.write("pam.d/raccoon", admit)
            host.write("pam.d/sshd", *pam, *["account include raccoon"] * (host is not self.master))


def _conf(name):
    return (ROOT / "conf" / name).read_text()


def main(command):
    if command[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    if missing := lacks():
        sys.exit(f"tools/cluster.py needs {missing}")
    os.umask(0o022)
    with Cluster() as cluster:
        cluster.up()
        if not command:
            print("You are ann, on the master of n0, n1 and n2. Try: cmsubmit -I -p 6 -t 5 bpsh -p hostname")
        prefix = cluster.master.prefix("ann", cluster.folder / "ann")
        environment = {"PATH": PATH, "LANG": "C.UTF-8", "TERM": os.environ.get("TERM", "dumb")}
        return subprocess.run([*prefix, *(command or ["bash"])], env=environment).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
