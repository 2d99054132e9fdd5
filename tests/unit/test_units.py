import pytest
from hypothesis import given
from hypothesis import strategies as st

from raccoon.model.errors import RaccoonError
from raccoon.model.text import from_bytes, printable
from raccoon.model.units import MAX_DURATION_SECONDS, format_duration, format_size, parse_duration, parse_size
from raccoon.protocol import codec


@pytest.mark.parametrize(
    ("text", "seconds"),
    {
        "10": 600,
        "010": 600,
        "0.5": 30,
        "90s": 90,
        "2h30m": 9000,
        "2H 30M": 9000,
        "1.1h": 3960,
        "1d": 86400,
        "2 hours": 7200,
        "01:00:09": 3609,
        "100:00:00": 360000,
        "1-00:00:01": 86401,
    }.items(),
)
def test_a_duration_is_read_with_bare_numbers_as_minutes(text, seconds):
    assert parse_duration(text, bare_unit="m") == seconds


@pytest.mark.parametrize(
    ("text", "cause"),
    {
        "1:30": "ambiguous",
        "30": "ambiguous",
        "0s": "zero",
        "-5m": "not a length",
        "2h30": "not a length",
        "1,5h": "not a length",
        "": "not a length",
        "99999d": "over the limit",
    }.items(),
)
def test_a_doubtful_duration_is_refused(text, cause):
    with pytest.raises(RaccoonError, match=cause):
        parse_duration(text)


@given(st.integers(1, MAX_DURATION_SECONDS))
def test_every_way_of_writing_a_duration_agrees(seconds):
    clock = f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    assert parse_duration(format_duration(seconds)) == parse_duration(clock) == parse_duration(f"{seconds}s") == seconds


@given(st.text() | st.text("0123456789:.-dhms "))
def test_any_text_is_a_duration_in_range_or_a_refusal(text):
    try:
        assert 0 < parse_duration(text, bare_unit="m") <= MAX_DURATION_SECONDS
    except RaccoonError as error:
        assert "time" in str(error)


@pytest.mark.parametrize(("text", "size"), {"4gb": 4 << 30, "512M": 512 << 20, "1.5 GiB": 3 << 29, "7b": 7}.items())
def test_a_size_is_in_powers_of_1024(text, size):
    assert parse_size(text) == parse_size(format_size(size)) == size


@given(st.binary())
def test_any_bytes_cross_xmlrpc_whole_and_show_as_one_harmless_line(data):
    text = from_bytes(data)
    assert codec.decode_call(codec.encode_call("m", (text, 2**40))) == ("m", [text, 2**40])
    assert codec.decode_result(codec.encode_result([text])) == [text]
    assert printable(text).isprintable()
