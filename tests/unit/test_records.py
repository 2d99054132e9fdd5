"""Messages and spool files can be read by other releases, and refuse what does not fit."""

import pytest

from raccoon.model.job import Usage
from raccoon.model.node_policy import OwnerAction
from raccoon.model.reason import Code, Reason
from raccoon.model.states import State
from raccoon.protocol.leases import Ending, Hello, Holding, Orders, Phase, Report, Result
from raccoon.protocol.records import from_json, from_line, to_line

LEAST = {"id": "1.1", "phase": "ready"}


def test_nested_records_come_back_from_one_line_with_their_types():
    ending = Ending(State.FAILED, Reason(Code.SIGNAL, "two\nlines, and a raw byte: \udcff"))
    result = Result(ending, 5.5, Usage(1.5, 2, 3), signal=9)
    report = Report("1.1", Phase.CLEAN, result=result, owner_action=OwnerAction.STOP, drain=("n0", "why"))
    hello = Hello("1.0", 7, 2, {"n0": "in use"}, (report,), (Holding("2.1", ["n0"], "", Orders(60)),))
    read = from_line(Hello, to_line(hello))
    assert (read, to_line(hello).count(b"\n")) == (hello, 1)
    assert read.reports[0].result.ending.outcome is State.FAILED


def test_unknown_keys_are_ignored_at_any_depth_and_missing_ones_take_their_defaults():
    data = LEAST | {"op": "report", "waits_for": {"code": "terminal", "text": "waits", "colour": [1]}}
    assert from_json(Report, data) == Report("1.1", Phase.READY, waits_for=Reason(Code.TERMINAL, "waits"))


def test_a_later_releases_reason_code_keeps_its_sentence():
    assert from_json(Reason, {"code": "meteor", "text": "it was hit"}) == Reason(Code.OTHER, "it was hit")


@pytest.mark.parametrize(
    "wrong",
    [
        {"id": 1},
        {"id": None},
        {"phase": "dancing"},
        {"wall_seconds": "60"},
        {"waits_for": ["terminal", "waits"]},
        {"waits_for": {"code": "terminal"}},
        {"drain": ["n0"]},
        {"drain": ["n0", 1]},
        {"drain": "n0"},
    ],
    ids=str,
)
def test_a_field_of_the_wrong_type_is_refused(wrong):
    with pytest.raises(ValueError):
        from_json(Report, LEAST | wrong)


@pytest.mark.parametrize("line", [b"", b"null", b"[]", b'{"id": "1.1"}', b'{"id": "1.1", "phase": "rea', b"\xff"])
def test_a_line_that_is_not_a_whole_record_is_refused(line):
    with pytest.raises(ValueError):
        from_line(Report, line)
