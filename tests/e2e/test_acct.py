"""`raccoon acct --from`, which needs no daemon."""

import contextlib
import csv
import gzip
import json
import os
import pty

import pytest
from lxml import etree

from raccoon.accounting.logs import MAX_LINE_CHARACTERS
from tests.accounting import ended

APRIL = "04/30/2025 23:59:59"
LINES = [
    "03/03/2025 11:06:40;Q;1.head;queue=batch",
    ended("1.head"),
    ended("2.head", "R", user="ben", Exit_status=-3, **{"resources_used.cput": "0"}),
    ended("2.head", stamp=APRIL, user="ben", Exit_status=271, start=1741004200, end=1741007800),
    ended("3[4].head", stamp=APRIL, account=None, queue="long", qtime=1740999400, jobname="Zo\u00eb"),
    ended("3[].head", stamp=APRIL),
]
TEXT = "\n".join(LINES) + "\n"


@pytest.fixture
def acct(site):
    (site.work / "log").write_text(TEXT)
    return lambda *words, **options: site.run("raccoon", "acct", *words, **options)


def rows(acct, by, *words, log="log"):
    return json.loads(acct("--by", by, "--json", *words, "--from", log).stdout)[f"{by}s"]


def test_a_job_has_its_wait_processor_hours_and_efficiency(acct):
    first, *rest = rows(acct, "job")
    assert [first[key] for key in ("wait_seconds", "processor_hours", "efficiency")] == [600, 4, 0.75]
    assert [(job["id"], job["state"]) for job in rest] == [
        ("2.head", "requeued"),
        ("2.head", "failed"),
        ("3[4].head", "completed"),
    ]


def test_totals_count_a_requeued_job_once_and_charge_both_its_runs(acct):
    assert rows(acct, "user")[1] == {
        "user": "ben",
        "jobs": 1,
        "unsuccessful": 1,
        "requeues": 1,
        "mean_wait_seconds": 2400,
        "max_wait_seconds": 4200,
        "processor_hours": 8,
        "cpu_hours": 3,
        "efficiency": 0.375,
    }
    assert acct("--by", "user", "--from", "log").stdout.splitlines()[2].split() == (
        ["ben", "1", "1", "1", "40m", "1h10m", "8.00", "3.00", "38%"]
    )


@pytest.mark.parametrize(
    ("by", "flags", "hours"),
    [
        ("group", [], {"physics": 16}),
        ("project", [], {None: 4, "optics": 12}),
        ("queue", ["--user", "ann,zed"], {"batch": 4, "long": 4}),
        ("month", [], {"2025-03": 8, "2025-04": 8}),
        ("month", ["--until", "2025-03"], {"2025-03": 8}),
        ("user", ["--since", "2025-04-30", "--until", "2025-04-30", "--project", "optics"], {"ben": 4}),
    ],
)
def test_runs_are_grouped_and_selected(acct, by, flags, hours):
    assert {row[by]: row["processor_hours"] for row in rows(acct, by, *flags)} == hours


def test_a_log_reads_the_same_however_it_was_kept(site, acct):
    clean = rows(acct, "job")
    (site.work / "windows").write_text(TEXT.replace("\n", " \n\n").rstrip(), "utf-8-sig", newline="\r\n")
    (site.work / "days").mkdir()
    (site.work / "days/20250303.gz").write_bytes(gzip.compress("\n".join(LINES[:3]).encode()))
    (site.work / "days/20250430").write_text("\n".join(LINES[3:]))
    assert rows(acct, "job", log="windows") == clean
    assert rows(acct, "job", "--from", "days", log="days/20250430") == clean
    assert json.loads(acct("--json", "--from", "-", input=TEXT).stdout)["jobs"] == clean


def test_damaged_lines_are_named_and_the_rest_is_read(site, acct):
    (site.work / "log").write_text("\n".join([LINES[1][:80], "x" * (MAX_LINE_CHARACTERS + 5), LINES[1], "\x1b[2J"]))
    result = acct("--by", "record", "--json", "--from", "log")
    report = json.loads(result.stdout)
    assert ([row["line"] for row in report["records"]], report["damaged_lines"]) == ([3], 3)
    assert [line.split()[3] for line in result.stderr.splitlines()] == ["1", "2", "4"]
    assert "over the limit" in result.stderr
    assert "\x1b" not in result.stderr


@pytest.mark.parametrize(
    ("data", "fault"),
    [(gzip.compress(TEXT.encode())[:30], "could not be read to its end"), (b"text\n" * 500, "holds no PBS accounting")],
    ids=["cut gzip", "not a log"],
)
def test_an_unreadable_file_fails_the_command_but_not_the_other_files(site, acct, data, fault):
    (site.work / "bad").write_bytes(data)
    result = acct("--json", "--from", "bad", "log", status=1)
    assert fault in result.stderr
    assert len(result.stderr.splitlines()) < 110
    assert len(json.loads(result.stdout)["jobs"]) == 4


@pytest.mark.parametrize(
    ("words", "status", "fault"),
    [
        (["--from", "nothing"], 1, "nothing: No such file"),
        (["--since", "03/04/2025"], 2, "write it as 2025-03-31"),
        (["--since", "2025-04", "--until", "2025-03-31"], 2, "later than"),
        (["--by", "user", "--format", "swf"], 2, "no form for --by user"),
        ([], 1, "not running"),
    ],
)
def test_refusals_say_why(acct, words, status, fault):
    result = acct(*words, status=status)
    assert fault in result.stderr
    assert result.stdout == ""


def test_csv_holds_no_formula_and_keeps_numbers(site, acct):
    names = ["=1+1", "+x", "-x", "@x", "\\x20=x", "\\x09=x", "a;=x", 'a,"b']
    (site.work / "log").write_text("\n".join(ended(jobname=name, Exit_status=-3) for name in names))
    table = list(csv.DictReader(acct("--format", "csv", "--from", "log").stdout.splitlines()))
    assert [row["name"] for row in table] == ["'=1+1", "'+x", "'-x", "'@x", "' =x", "\\t=x", "a;'=x", 'a,"b']
    assert table[0]["exit_status"] == "-3"


def test_xml_is_valid_against_the_schema_that_the_command_prints(acct):
    schema = etree.XMLSchema(etree.fromstring(acct("--schema").stdout.encode()))
    for words, count in (([], 6), (["--by", "job"], 4), (["--user", "zed"], 0)):
        root = etree.fromstring(acct("--format", "xml", *words, "--from", "log").stdout.encode())
        schema.assertValid(root)
        assert len(root) == count


def test_swf_is_in_order_of_submission_and_is_replayed(site, acct):
    trace = acct("--format", "swf", "--from", "log").stdout
    assert "; UnixStartTime: 1740999400\n; MaxProcs: 12\n" in trace
    assert [line for line in trace.splitlines() if line[0] != ";"] == [
        "1 0 1200 3600 4 2700 512 4 7200 -1 1 1 1 -1 2 -1 -1 -1",
        "2 600 600 3600 4 2700 512 4 7200 -1 1 1 1 -1 1 -1 -1 -1",
        "3 600 600 3600 4 0 512 4 7200 -1 0 2 1 -1 1 -1 -1 -1",
        "4 600 4200 3600 4 2700 512 4 7200 -1 0 2 1 -1 1 -1 -1 -1",
    ]
    (site.work / "past.swf").write_text(trace)
    replay = site.json("raccoon", "simulate", "past.swf")
    assert (replay["jobs"], replay["max_wait_seconds"]) == (4, 3000)


def test_a_terminal_gets_a_progress_bar_and_the_output_none_of_it(site, acct):
    screen, terminal = pty.openpty()
    words = ["raccoon", "acct", "--json", "--from", "log"]
    with site.popen(*words, stderr=terminal, env={"TERM": "xterm"}) as process:
        os.close(terminal)
        drawn = b""
        with contextlib.suppress(OSError):
            while data := os.read(screen, 4096):
                drawn += data
        assert len(json.load(process.stdout)["jobs"]) == 4
    os.close(screen)
    assert b"100%" in drawn
