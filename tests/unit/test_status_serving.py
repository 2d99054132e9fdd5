"""The web port's sharing and limits, on a clock that the test moves."""

from types import SimpleNamespace

import pytest
from twisted.internet.testing import MemoryReactorClock, StringTransport

from raccoon.config.schema import Settings
from raccoon.daemon.web import server, shared_pages
from raccoon.daemon.web.routes import Routes
from raccoon.web.snapshot import Snapshot


class Port:
    def __init__(self):
        self.clock, self.tasks = MemoryReactorClock(), []
        self.clock.callFromThread = lambda function, *args: function(*args)
        self.health = {"healthy": True, "threads": {"wiki": "ok"}}
        core = SimpleNamespace(reactor=self.clock, settings=Settings(), on_reload=[])
        health, observer = SimpleNamespace(report=lambda: self.health), SimpleNamespace(snapshot=lambda *_: Snapshot(0))
        core.web = SimpleNamespace(post=lambda *task: self.tasks.append(task))
        pages = shared_pages.SharedPages(core, health, observer)
        self.server = server.Server(self.clock, Routes(core, health, pages))

    def connect(self):
        connection = self.server.buildProtocol(None)
        connection.makeConnection(StringTransport())
        return connection

    def get(self, path):
        connection = self.connect()
        connection.dataReceived(f"GET /{path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        return connection.transport

    def draw(self):
        """Returns how many pages there were to draw."""
        tasks, self.tasks = self.tasks, []
        for function, *args in tasks:
            function(*args)
        return len(tasks)


@pytest.fixture
def port():
    return Port()


def test_open_pages_share_one_rendering_and_nothing_is_drawn_while_nobody_looks(port):
    readers = [port.get(f"queue?unknown={number}") for number in range(20)]
    assert port.draw() == 1
    readers.append(port.get("queue"))
    assert all(reader.value().startswith(b"HTTP/1.1 200") for reader in readers)
    port.clock.advance(5)
    assert port.draw() == 0
    port.get("queue")
    assert port.draw() == 1


def test_too_many_different_pages_are_refused_but_the_main_ones_are_not(port):
    for number in range(shared_pages.MAX_WAITING_PAGES):
        port.get(f"queue?q={number}")
    assert b"limit of 32 different pages" in port.get("queue?q=more").value()
    front = port.get("")
    port.draw()
    assert front.value().startswith(b"HTTP/1.1 200")


def test_a_client_that_trickles_is_cut_off_at_the_deadline(port):
    connection = port.connect()
    for _ in range(server.CONNECTION_SECONDS):
        assert not connection.transport.disconnecting
        connection.dataReceived(b"G")
        port.clock.advance(1)
    assert connection.transport.disconnecting


def test_healthz_fails_with_a_thread_and_needs_none_to_answer(port):
    port.health = {"healthy": False, "threads": {"wiki": "hung"}, "stuck": []}
    answer = port.get("healthz").value()
    assert answer.startswith(b"HTTP/1.1 503")
    assert b'"wiki": "hung"' in answer
