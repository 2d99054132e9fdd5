"""A private Raccoon and a private Slurm."""

import contextlib
import os
import pwd
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from raccoon.client import Client
from tools.compare.measuring import System, wait_until

SLOTS = 64
_PATH = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/bin"
_SLURM_CONF = """
ClusterName=peer
SlurmctldHost={host}(127.0.0.1)
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
SlurmctldDebug=error
SlurmdDebug=error
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,default_queue_depth=200,sched_interval=1
MinJobAge=10
MaxArraySize=20001
MaxJobCount=50000
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs={slots}
PartitionName=batch Nodes=ALL Default=YES State=UP
"""


class Raccoon(System):
    """With its default durability."""

    SUBMIT = ("cmsubmit", "-p1", "-t5", "-m", "n", "-o", os.devnull, "-j", "oe")

    def __init__(self, folder: Path, settings: str) -> None:
        self.home = folder / "home"
        super().__init__(folder, {"PATH": _PATH, "RACCOON_HOME": str(self.home), "LANG": "C.UTF-8"})
        self.home.mkdir()
        self.configure(settings)
        self.client = Client(self.home)

    def configure(self, settings: str) -> None:
        (self.home / "raccoon.yaml").write_text(settings)

    def quietly(self, *words: str) -> None:
        done = subprocess.run(["raccoon", *words], env=self.environment, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)

    @property
    def daemon(self) -> psutil.Process:
        return psutil.Process(self.client.status()["pid"])

    def submit(self, *argv: str, **fields: object) -> str:
        defaults = {"processors": 1, "wall_seconds": 300, "stdout": os.devnull, "join": "oe", "mail_events": []}
        return self.client.submit(argv, environment=self.environment, workdir=self.folder, **defaults | fields)


def local_nodes(count: int, cpus: int) -> str:
    return f"nodes: [{{names: 'n[0-{count - 1}]', transport: local, cpus: {cpus}}}]\n"


@contextlib.contextmanager
def raccoon(folder: Path, settings: str) -> Iterator[Raccoon]:
    instance = Raccoon(folder, settings)
    instance.quietly("up")
    try:
        yield instance
    finally:
        instance.quietly("down", "--cancel")
        instance.client.close()


@contextlib.contextmanager
def running(system: System, *words: str | Path) -> Iterator[psutil.Popen]:
    with (system.folder / f"{words[0]}.out").open("wb") as log:
        process = psutil.Popen(words, env=system.environment, cwd=system.folder, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


class Slurm(System):
    SUBMIT = ("sbatch", "--parsable", "-n1", "-t5", "-o", os.devnull)

    def is_empty(self) -> bool:
        return not self.run("squeue", "--noheader", "--format=%i")


@contextlib.contextmanager
def slurm(folder: Path) -> Iterator[Slurm]:
    """Tuned for short jobs. Without hwloc's plugins, each of its steps starts far sooner."""
    settings, key = folder / "slurm.conf", folder / "munge.key"
    system = Slurm(folder, {"PATH": _PATH, "SLURM_CONF": str(settings), "HWLOC_PLUGINS_PATH": str(folder / "none")})
    host, user = socket.gethostname().partition(".")[0], pwd.getpwuid(os.getuid()).pw_name
    settings.write_text(_SLURM_CONF.format(host=host, user=user, folder=folder, slots=SLOTS))
    key.write_bytes(os.urandom(128))
    key.chmod(0o600)
    files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    flags = (f"--{flag}={folder}/munge.{suffix}" for flag, suffix in files.items())
    with running(system, "munged", "--foreground", "--force", *flags):
        wait_until((folder / "munge.sock").exists, 30)
        with running(system, "slurmctld", "-D"), running(system, "slurmd", "-D"):
            wait_until(lambda: "idle\n" in system.run("sinfo", "--noheader", "--format=%T"), 60)
            yield system
