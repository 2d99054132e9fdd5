from pathlib import Path

import pytest

from raccoon.config.values import HostPort
from raccoon.daemon.monitor import hosts
from raccoon.daemon.monitor.poller import DESCRIPTION, SAMPLE, Answer
from raccoon.daemon.monitor.polling import Wish
from raccoon.daemon.monitor.reading import Reader
from raccoon.daemon.monitor.sources import Source
from tests.supermon import POSITIONAL_DESCRIPTION, named, positional

OWN = Source(HostPort("n0", 2709), frozenset({"n0"}))
LOCAL = Source(Path("metrics.sock"), frozenset({"n1", "n2"}))
SERVER, SPARE = Source(HostPort("a", 2709), bare_name="a"), Source(HostPort("b", 2709), bare_name="b")


@pytest.fixture
def table():
    table = hosts.HostTable([])
    table.configure([OWN, LOCAL, SERVER, SPARE], {})
    reader = Reader(table)
    table.hear = lambda source, *texts: reader.read(Answer(source, SAMPLE, f"({''.join(texts)})".encode(), "", "", 0))
    table.wait = lambda rounds: [table.next_round(4, 1000) for _ in range(rounds)]
    return table


def test_only_a_nodes_own_daemon_is_believed_about_its_state(table):
    table.hear(SERVER, named("n0", load=3, more="(raccoon (owner away))"))
    assert (table.new_facts["n0"].up, table.new_facts["n0"].load, table.new_facts["n0"].report) == (True, 3, ())
    table.hear(OWN, named("other", load=1, more="(raccoon (owner at%20work))"))
    table.hear(SERVER, named("n0", load=3))
    assert (table.new_facts["n0"].load, table.new_facts["n0"].report) == (1, (("owner", ("at work",)),))


def test_the_local_daemon_speaks_only_for_local_nodes(table):
    table.hear(LOCAL, named("n0"), named("n1"), named("stranger"))
    assert {name: host.up for name, host in table.hosts().items()} == {"n0": False, "n1": True, "n2": False}


def test_a_daemon_that_does_not_yet_know_all_its_nodes_is_asked_again(table):
    assert table.hear(LOCAL) is table.hear(LOCAL, named("n1")) is Wish.RETRY
    assert table.hear(LOCAL, named("n1"), named("n2")) is Wish.NOTHING


def test_only_a_change_of_standing_is_urgent(table):
    table.hear(OWN, named("n0"))
    assert table.urgent
    table.urgent = False
    table.hear(OWN, named("n0", 15, load=7))
    assert not table.urgent
    table.hear(OWN, named("n0", 30, more="(raccoon (owner here))"))
    assert table.urgent


def test_a_second_source_takes_over_before_the_host_is_down_and_starts_its_rates_afresh(table):
    table.hear(SERVER, named("x", 0))
    table.hear(SERVER, named("x", 15))
    table.hear(SPARE, named("x", 900, load=9))
    assert table.hosts()["x"].values["load_one"] == 1.5
    table.wait(3)
    table.hear(SPARE, named("x", 945, load=9))
    table.wait(1)
    assert table.hosts()["x"].values["load_one"] == 9
    assert "bytes_in" not in table.hosts()["x"].values


def test_no_rate_spans_a_time_when_the_host_was_down(table):
    table.hear(SERVER, named("x", 0))
    table.wait(3)
    assert table.hosts()["x"].up
    table.wait(1)
    assert table.hosts()["x"].reason == "the source a:2709 no longer reports it"
    table.hear(SERVER, named("x", 9000))
    assert table.hosts()["x"].up and "bytes_in" not in table.hosts()["x"].values


def test_a_sample_handed_out_twice_keeps_its_rates(table):
    table.hear(SERVER, named("x", 0))
    for seconds in (15, 15, 45):
        table.hear(SERVER, named("x", seconds))
        assert table.hosts()["x"].values["bytes_in"] == 1e6


def test_a_node_that_turns_to_garbage_goes_down_with_the_cause(table):
    table.hear(OWN, named("n0"))
    table.hear(OWN, "(n0 ((avenrun (avenrun nan))))")
    table.wait(4)
    assert not table.new_facts["n0"].up
    assert "its avenrun is not a whole number" in table.new_facts["n0"].reason


def test_hosts_and_metric_names_past_the_limits_are_left_out(table, monkeypatch, caplog):
    monkeypatch.setattr(hosts, "MAX_HOSTS", 5)
    monkeypatch.setattr(hosts, "MAX_EXTRA_NAMES", 1)
    table.hear(SERVER, *(named(f"x{number}", more=f"(odd (m{number} 1))") for number in range(9)))
    assert list(table.hosts())[3:] == ["x0", "x1"]
    assert "odd_m0" in table.hosts()["x0"].values and "odd_m1" not in table.hosts()["x1"].values
    assert caplog.text.count("past the limit") == 1


def test_a_name_with_a_number_too_long_for_a_node_range_is_ignored(table, caplog):
    longest = "x" + "9" * 100
    table.hear(SERVER, named(longest), named(longest + "9"))
    table.wait(4)
    assert [name for name in table.hosts() if name.startswith("x")] == [longest]
    assert f"down: {longest} " in caplog.text


def test_a_source_that_leaves_the_settings_is_forgotten_with_its_description(table):
    reader = Reader(table)

    def wishes(request, text):
        return [reader.read(Answer(source, request, text.encode(), "", "", 0)) for source in (SERVER, SPARE)]

    wishes(DESCRIPTION, POSITIONAL_DESCRIPTION)
    reader.keep_only([SPARE])
    assert wishes(SAMPLE, positional()) == [Wish.DESCRIPTION, Wish.NOTHING]
