"""The two peers of the Wiki socket in tests: real Maui, and a plain client for what Maui cannot be made to send."""

import os
import pathlib
import re
import socket
import subprocess
import time

import pytest

from raccoon.wiki import envelope
from raccoon.wiki.framing import frame
from tests.harness import DEADLINE_SECONDS, ROOT, until

SETTINGS = "scheduler: maui\nkill_grace: 1s\n"
RECORDING = pathlib.Path(__file__).parent / "fixtures" / "maui-3.3.1.jsonl"


def maui_prefix():
    if not (prefix := os.environ.get("RACCOON_TEST_MAUI")):
        pytest.skip("RACCOON_TEST_MAUI does not name Maui's install prefix")
    return pathlib.Path(prefix)


class Maui:
    """It listens on every interface, so `site` must be in a network namespace. Closing the site ends it."""

    def __init__(self, site):
        self.site, self.prefix, self.process = site, maui_prefix(), None
        self.home = site.home.parent / "maui"
        for folder in ("log", "spool", "stats"):
            (self.home / folder).mkdir(parents=True)
        self.env = {"MAUIHOMEDIR": str(self.home)}
        self.configure(self.shipped_cfg())

    @staticmethod
    def shipped_cfg(administrators="root"):
        text = (ROOT / "conf" / "maui.cfg").read_text()
        return text.replace("headnode", socket.gethostname()).replace("maui root", administrators)

    def configure(self, text):
        (self.home / "maui.cfg").write_text(text)

    def launch(self, *first_words):
        words = (*first_words, self.prefix / "sbin" / "maui", "-d")
        self.process = self.site.popen(*words, env=self.env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def start(self, *first_words):
        self.launch(*first_words)
        until(lambda: self.run("showq", status=None).returncode == 0 or self.process.poll() is not None, "Maui")
        assert self.process.poll() is None, "Maui did not start"
        return self

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def run(self, command, *words, **options):
        return self.site.run(self.prefix / "bin" / command, *words, env=self.env, **options)

    def says(self, command, *words):
        return self.run(command, *words, status=None).stdout

    def states(self):
        """What showq lists."""
        return dict(re.findall(r"^([0-9_]+)\*? +\S+ +([A-Za-z]+) +[0-9]+ ", self.says("showq"), re.MULTILINE))

    def shows(self, states):
        until(lambda: self.states() == states, f"showq to list {states}")

    def idle_order(self):
        return re.findall(r"^ *([0-9_]+)\*? +[0-9]+ +[0-9.]+ ", self.says("showq", "-i"), re.MULTILINE)

    def nodes(self):
        """The words of each line of `diagnose -n`."""
        lines = map(str.split, self.says("diagnose", "-n").splitlines())
        return {words[0]: words[1:] for words in lines if len(words) > 10 and re.fullmatch(r"\d+:\d+", words[2])}


def parse_listing(payload):
    """The records in order, as pairs of a name and its attributes."""
    head, *records = payload.split("#")
    assert head == f"SC=0 ARG={len(records)}", payload[:200]
    pairs = [record.split(":", 1) for record in records]
    assert all(re.fullmatch(r"STATE=\w+;(?:[A-Z]+=[^;]+;)*", text) for _, text in pairs), payload[:2000]
    return [(name, dict(item.split("=") for item in text.split(";")[:-1])) for name, text in pairs]


def read_to_end(connection):
    data = b"".join(iter(lambda: connection.recv(1 << 20), b""))
    assert data == frame(data[9:])
    return data


class WikiClient:
    def __init__(self, site):
        host, port = site.client.status()["endpoints"]["wiki"].split(":")
        self.address = host, int(port)

    def connect(self):
        return socket.create_connection(self.address, DEADLINE_SECONDS)

    def exchange(self, message):
        with self.connect() as connection:
            connection.sendall(message)
            return read_to_end(connection)

    def ask(self, payload, key=None):
        reply, reply_key = envelope.unseal(self.exchange(frame(envelope.seal(payload.encode(), key, time.time())))[9:])
        assert reply_key == key
        return reply.decode()

    def order(self, command, argument):
        reply = self.ask(f"CMD={command} ARG={argument}")
        assert reply.startswith("SC=0"), reply

    def job_records(self, argument="0:ALL"):
        return parse_listing(self.ask(f"CMD=GETJOBS ARG={argument}"))

    def jobs(self, argument="0:ALL"):
        return dict(self.job_records(argument))

    def nodes(self, argument="0:ALL"):
        return dict(parse_listing(self.ask(f"CMD=GETNODES ARG={argument}")))


def perform(site, step):
    """A step of the recording that is not traffic."""
    if "up" in step:
        site.up(settings=step["up"])
    elif "crash" in step:
        site.kill_daemon()
        site.up()
    else:
        site.run(*step["run"])


def settled_states(site):
    """The unfinished jobs' states, unless one is about to change by itself."""
    jobs = site.client.jobs()
    if not any(job["state"] in ("starting", "cleanup") or job["reason_code"] == "cancelled" for job in jobs):
        return {job["id"]: job["state"] for job in jobs}
    return None
