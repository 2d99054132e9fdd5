import gzip
import json

import pytest
from lxml import etree

from tests.harness import shared_data

# Submit time, run time, processors and limit. The fourth is cut at its limit, and the last two cannot be replayed.
JOBS = [(0, 100, 3, 100), (1, 50, 4, 60), (2, 20, 1, 30), (3, 500, 1, 200), (4, -1, 1, 10), (5, 10, 5, 10)]
TRACE = "; MaxProcs: 4\n" + "".join(
    f"{number} {at} -1 {ran} {size} -1 -1 {size} {limit} -1 1 1 1 -1 -1 -1 -1 -1\n"
    for number, (at, ran, size, limit) in enumerate(JOBS, 1)
)


@pytest.fixture
def trace(site):
    (site.work / "small.swf").write_text(TRACE)
    return "small.swf"


def test_a_replay_gives_the_figures_worked_out_by_hand(site, trace):
    assert site.json("raccoon", "simulate", trace, "--order", "fifo", "--backfill", "easy") == {
        "version": 1,
        "jobs": 4,
        "processors": 4,
        "mean_wait_seconds": (99 + 147) / 4,
        "mean_bounded_slowdown": pytest.approx((1 + 149 / 50 + 1 + 347 / 200) / 4),
        "max_wait_seconds": 147,
        "utilisation": pytest.approx(720 / (4 * 350)),
    }


def test_a_settings_file_chooses_the_policy_and_the_nodes(site, trace):
    (site.work / "s.yaml").write_text("order: fifo\nbackfill: none\nnodes: [{names: 'n[0-1]', cpus: 2}]\n")
    assert site.json("raccoon", "simulate", trace, "--settings", "s.yaml")["mean_wait_seconds"] == (99 + 148 + 147) / 4


def test_a_gzipped_trace_saved_on_windows_is_replayed_and_drawn(site):
    (site.work / "<a>.gz").write_bytes(gzip.compress(TRACE.replace("\n", "\r\n\r\n").encode("utf-8-sig")))
    done = site.run("raccoon", "simulate", "<a>.gz", "--svg", "chart.svg")
    assert "4 on 4 processors" in done.stdout
    assert "1 job without a run time" in done.stderr and "1 job larger than the machine" in done.stderr
    words = "".join(etree.parse(site.work / "chart.svg").getroot().itertext())
    assert "<a>.gz" in words and "Processors in use" in words and "Wait by time" in words


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TRACE.encode() + b"7 8 9\n", "line 8: a job in the Standard Workload Format has 18 numbers"),
        (TRACE.replace("500", "nan").encode(), "line 5: field 4"),
        (gzip.compress(TRACE.encode(), mtime=0)[:-12], "damaged or cut short"),
        (b"; nothing\n", "no job that can be replayed"),
    ],
    ids=["short line", "not a number", "cut short", "empty"],
)
def test_a_damaged_trace_is_refused_with_the_place(site, content, cause):
    (site.work / "bad.swf").write_bytes(content)
    assert cause in site.run("raccoon", "simulate", "bad.swf", status=1).stderr


def kth(site, *flags):
    # Without the usual deadline, which a slow machine may need longer than.
    with site.popen("raccoon", "simulate", shared_data("traces/KTH-SP2-1996.swf.gz"), "--json", *flags) as replay:
        figures = json.loads(replay.communicate()[0])
    assert figures["jobs"] == 28_481
    return figures


@pytest.mark.timeout(900)
def test_kth_without_backfill_gives_the_reference_wait(site):
    assert round(kth(site, "--order", "fifo", "--backfill", "none")["mean_wait_seconds"]) == 353_776


@pytest.mark.timeout(900)
def test_kth_under_easy_gives_the_published_slowdown_and_the_default_policy_beats_it(site):
    easy, default = kth(site, "--order", "fifo", "--backfill", "easy"), kth(site)
    assert easy["mean_bounded_slowdown"] == pytest.approx(92.6, rel=0.01)
    for key, most in (("mean_bounded_slowdown", 0.6), ("mean_wait_seconds", 0.8), ("max_wait_seconds", 1.4)):
        assert default[key] <= most * easy[key], key
