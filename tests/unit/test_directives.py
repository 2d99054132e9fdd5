"""What `cmsubmit --dry-run --json` makes of each system's directives, with the clock at 2025-01-15 12:00."""

import contextlib
import datetime
import io
import json
import os
import pathlib
import pwd
import re
import tempfile
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raccoon.cli import cmsubmit
from raccoon.scripts import grid_engine, loadleveler, lsf, pbs, slurm
from tests.harness import ROOT, shared_data

NOW = datetime.datetime(2025, 1, 15, 12).timestamp()
GB = 1 << 30


def read(content, *flags):
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "job.sh")
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        stdout, stderr = io.StringIO(), io.StringIO()
        with (
            mock.patch("sys.argv", ["cmsubmit", "--dry-run", "--json", *flags, str(path)]),
            mock.patch("time.time", lambda: NOW),
            contextlib.redirect_stdout(stdout),
            contextlib.redirect_stderr(stderr),
            pytest.raises(SystemExit) as ending,
        ):
            cmsubmit.main()
    answer = json.loads(stdout.getvalue() or "{}")
    return SimpleNamespace(status=ending.value.code, said=stderr.getvalue(), answer=answer)


def request(header, *flags):
    result = read(f"#!/bin/sh\n{header}\necho hello\n", *flags)
    assert result.status == 0, result.said
    return result.answer["request"]


def begins(resolved):
    return {"begin": {"raw": mock.ANY, "resolved": resolved}}


def after(**kinds):
    return {"dependencies": [{"type": kind, "jobs": jobs} for kind, jobs in kinds.items()]}


def test_real_headers_are_read_as_they_are_labelled():
    rows = [json.loads(line) for line in shared_data("batch/directives.jsonl").read_text().splitlines()]
    found, labelled = {}, {}
    for row in rows:
        result = read(row["header"])
        if row["expected"] == "error":
            found[row["id"]], labelled[row["id"]] = result.status, 1
            continue
        assert result.status == 0, (row["id"], result.said)
        steps = zip(result.answer.get("steps", ()), row["steps"] or (), strict=True)
        pairs = [(result.answer["request"], row["expected"]), *((a["request"], b["request"]) for a, b in steps)]
        for position, (ours, label) in enumerate(pairs):
            for key in label.keys() - {"memory_option", *row["uncertain"]}:
                found[row["id"], position, key], labelled[row["id"], position, key] = ours[key], label[key]
    assert found == labelled


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("#PBS -l walltime=30", {"wall_seconds": 30}),
        ("#PBS -l walltime=1:30", {"wall_seconds": 90}),
        ("#PBS -l walltime=2:01:00:00,cput=10:00", {"wall_seconds": 176_400, "cpu_seconds": 600}),
        ("#PBS -l mem=1gw", {"memory_bytes": 8 * GB, "memory_scope": "job"}),
        ("#PBS -l vmem=4gb\n#PBS -l mem=2GB", {"memory_bytes": 2 * GB}),
        ("  #PBS -l nodes=2:ppn=2, \\\n walltime=5:00", {"processors": 4, "wall_seconds": 300}),
        ("#PBS -l nodes=1#shared # it's mine", {"nodespec": "1#shared"}),
        ("#PBS -l nodes=1,ncpus=8", {"processors": 8, "nodespec": "1:ppn=8"}),
        ("#PBS -l nodes=2:ppn=2\n#PBS -l nodes=3", {"processors": 3}),
        ("#PBS -l select=2:ncpus=8:mpiprocs=2", {"nodespec": "2:ppn=8", "cpus_per_task": 4}),
        ("#PBS -l select=1:ncpus=2+2:ncpus=4:ngpus=1", {"processors": 10, "nodes": 3, "ppn": None}),
        ("#PBS -l select=4:ncpus=1", {"processors": 4, "nodes": 4, "nodespec": None}),
        ("#PBS -l select=4:ncpus=1,place=scatter:excl", {"nodespec": "4:ppn=1#excl"}),
        ("#PBS -l place=pack,select=4:ncpus=2", {"nodespec": "1:ppn=8"}),
        ("#PBS -J 2-7:2 -W max_run_subjobs=2", {"array": {"ranges": [[2, 7, 2]], "max_running": 2}}),
        ("#PBS -W depend=afterok:1.a:2,afteranyarray:3[],umask=22", after(afterok=["1.a", "2"], afterany=["3[]"])),
        ("#PBS -Vh -a 141300 -j oe -j n", {"hold": True, "join": None, **begins("2025-02-14T13:00:00")}),
        ("#$ -l h_rt=90,h_vmem=2g", {"wall_seconds": 90, "memory_bytes": 2 * 10**9, "memory_scope": "process"}),
        ("#$ -l h_rt=1::1 -N a#b", {"wall_seconds": 3601, "name": "a"}),
        ("#$ -pe smp 4-8", {"processors": 4, "nodespec": "1:ppn=4"}),
        ("#$ -pe openmpi 4 -l h_cpu=10", {"processors": 4, "nodespec": None, "cpu_seconds": 40}),
        ("#$ -pe pvm 16-2 -l gpu", {"nodespec": "1:ppn=2:gpus=1"}),
        ("#PBS -l mppwidth=48,mppnppn=24", {"nodespec": "2:ppn=24"}),
        ("#SBATCH --array=[1-5]%2", {"array": {"ranges": [[1, 5, 1]], "max_running": 2}}),
        ("#$ -tc 3 -t 2-10:2", {"array": {"ranges": [[2, 10, 2]], "max_running": 3}}),
        ("#$ -hold_jid 4,prep* -a 01010000", after(afterany=["4", "prep*"]) | begins("2025-01-01T00:00:00")),
        ("#$ -soft -l h_rt=5 -hard -q b -j y -j n", {"wall_seconds": None, "queue": "b", "join": None}),
        ("date\n#$ -N late", {"name": "late"}),
        ("#$ -N outer\ncat >next <<'END'\n#$ -N inner\nEND\n#$ -q b", {"name": "outer", "queue": "b"}),
        ("#BSUB -W 1:30 -n2,8 -Jx", {"wall_seconds": 5400, "processors": 2, "name": "x"}),
        ("#BSUB -J 'a[1-9:2]%3'", {"name": "a", "array": {"ranges": [[1, 9, 2]], "max_running": 3}}),
        ("#BSUB -n 5 -R span[ptile=2]", {"nodespec": "2:ppn=2+1:ppn=1", "nodes": 3, "ppn": None}),
        ("#BSUB -R 'rusage[mem=1G/host:matlab=1]'", {"memory_scope": "node", "resources": {"matlab": 1}}),
        ("""#BSUB -w 'ended("a*") && (exit(4)) && 7'""", after(afterany=["a*"], afternotok=["4"], afterok=["7"])),
        ("#BSUB -w 'numdone(4, *)'", after(afterok=["4"])),
        ("#BSUB -b 11:00", begins("2025-01-16T11:00:00")),
        ("#BSUB -b 14:20:00", begins("2025-02-14T20:00:00")),
        ("#BSUB -b 2026:3:1:8:30", begins("2026-03-01T08:30:00")),
        ("#SBATCH -t 1:30", {"wall_seconds": 120}),
        ("#SBATCH -t 2-3", {"wall_seconds": 183_600}),
        ("#SBATCH --time 1-0:30 --mem=0", {"wall_seconds": 88_200, "memory_bytes": None}),
        ("#SBATCH -N2 -n3 -c2", {"processors": 6, "nodespec": "1:ppn=4+1:ppn=2", "cpus_per_task": 2}),
        ("#SBATCH -n 4 --gres=gpu:2", {"nodespec": "1:ppn=4:gpus=2", "nodes": None}),
        ("#SBATCH -w n[08-09] -C 'a&b' --exclusive=user", {"nodespec": "n08:ppn=1+n09:ppn=1#a#b#excl"}),
        ("#SBATCH -w r[1-2]n[1,3]", {"nodespec": "r1n1:ppn=1+r1n3:ppn=1+r2n1:ppn=1+r2n3:ppn=1"}),
        ("#SBATCH -d afterok:1:2_3,singleton", after(afterok=["1", "2_3"], singleton=[])),
        ("#SBATCH --job='a b' --nice -5 --mail-user=", {"name": "a b", "mail_to": None}),
        ("#SBATCH --begin=now+2hours", begins("2025-01-15T14:00:00")),
        ("#SBATCH --begin=noon", begins("2025-01-16T12:00:00")),
        ("#SBATCH -b 4:30pm", begins("2025-01-15T16:30:00")),
        ("#SBATCH -b tomorrow", begins("2025-01-16T00:00:00")),
        ("#SBATCH -b 03/04/26", begins("2026-03-04T00:00:00")),
        ("#SBATCH -b 2025-06-15T08:05", begins("2025-06-15T08:05:00")),
        ("#SBATCH --mail-type=begin\n#SBATCH --mail-type=END,", {"mail_events": ["begin", "end"]}),
        ("#SBATCH --mail-type=END,NONE", {"mail_events": []}),
        ("#SBATCH -a 1-9%0", {"array": {"ranges": [[1, 9, 1]], "max_running": None}}),
        (
            "#SBATCH --cpus-per-gpu=8 --mem-per-gpu=20G\n#SBATCH --gres=gpu:2",
            {"nodespec": "1:ppn=16:gpus=2", "cpus_per_task": 16, "memory_bytes": 40 * GB, "memory_scope": "node"},
        ),
        (
            "#SBATCH -N 2 --gpus-per-node=4 --ntasks-per-gpu=1 --cpus-per-gpu=3 --mem-per-gpu=1G",
            {"nodespec": "2:ppn=12:gpus=4", "cpus_per_task": 3, "memory_bytes": 4 * GB},
        ),
        ("#SBATCH -N 1 -n 4 --ntasks-per-gpu=2", {"nodespec": "1:ppn=4:gpus=2"}),
        ("#$ -t 1:22", {"array": {"ranges": [[1, 22, 1]], "max_running": None}}),
        ("#$ -t 2:8:3", {"array": {"ranges": [[2, 8, 3]], "max_running": None}}),
        ("#BSUB -R rusage[ngpus_physical=2.00:duration=5]", {"nodespec": "1:ppn=1:gpus=2", "resources": None}),
        ("#BSUB -R 'rusage[mem=1G||mem=2G]'", {"memory_bytes": GB}),
        ("#BSUB -n 9 -R '1*{span[hosts=1]} + 8*{span[ptile=4]}'", {"processors": 9, "nodespec": None}),
        ("""#PBS -F '"a b" c'""", {"argv": [mock.ANY, "a b", "c"]}),
        ("# @ total_tasks = 8\n# @ cpu_limit = 10\n# @ queue", {"cpu_seconds": 80}),
        ("# @ node = 2\n# @ job_cpu_limit = 30\n# @ cpu_limit = 10\n# @ queue", {"cpu_seconds": 60}),
        ("#SBATCH\u00a0-n\u00a02", {"processors": 2}),
        ("#@ WALL_CLOCK_LIMIT = 1:30,1:00\n#  @  Queue", {"wall_seconds": 90}),
        (
            "# @ node = 2, 4\n# @ arguments = $(user)\n# @ queue",
            {"nodes": 2, "argv": [mock.ANY, pwd.getpwuid(os.getuid())[0]]},
        ),
        ("#PBS -P first -A second -P third", {"project": "second"}),
        ("# @ node = 2\n# @ total_tasks = 6\n# @ queue", {"processors": 6, "nodespec": "2:ppn=3"}),
        ("# @ startdate = 02/03/2025 04:05\n# @ queue", begins("2025-02-03T04:05:00")),
        ("# @ executable = run\n# @ arguments = -n 'a b' $(stepid)\n# @ queue", {"argv": ["./run", "-n", "a b", "0"]}),
    ],
)
def test_a_directive_is_read_by_the_rules_of_its_own_system(header, expected):
    understood = request(header)
    assert {key: understood[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("#PBS -N a\n#PBS -k oe", "-k oe has no meaning here"),
        ("#PBS -N a\n#PBS -l select=1:model=ivy", "model=ivy has no meaning"),
        ("#PBS -l mem=2gb\n#PBS -l vmem=4gb", "vmem is ignored"),
        ("#PBS -N a\n#PBS -l mem=4000", "4,000 bytes"),
        ("#PBS -N a\n#PBS -M $EMAIL", "not a mail address"),
        ("#PBS -N a\n#PBS -N b and more", "'and more' belongs to no option"),
        ("#PBS -N a\n#SBATCH -n 2", "read by its #PBS lines"),
        ("#SBATCH -J a\n#SBATCH --tyme=5", "did you mean '--time'"),
        ("#SBATCH -J a\n  #SBATCH -n 2", "first column"),
        ("#SBATCH -n 4\n#SBATCH --exclusive", "no number of nodes"),
        ("#SBATCH -J a\n#SBATCH -t UNLIMITED", "the queue's default"),
        ("#SBATCH -J a\n#SBATCH --mail-type=END,ERROR", "mail type ERROR has no meaning"),
        ("#SBATCH -J a\n#SBATCH --cpus-per-gpu=2", "asks for no GPU"),
        ("#SBATCH -J a\n#SBTACH --time=5", "no #SBTACH lines"),
        ("#PBS -N a\n#pbs -l nodes=2", "no #pbs lines"),
        ("#BSUB -n 48\n#BSUB -R rusage[mem=1GB]", "write rusage[mem=1GB/task]"),
        ("#BSUB -J a\n#BSUB -M 16000", "write -M 16000MB"),
        ("#$ -cwd\n#$ -l rmem=2G", "rmem=2G has no meaning"),
        ("#$ -cwd\n#$HOME/bin/old", "holds no option"),
        ("#BSUB -J a\n#BSUB -wt 2", "-wt 2 has no meaning"),
        ("# @ job_name = a\n# @ bg_size = 64\n# @ queue", "bg_size has no meaning"),
        ("# @ job_name = a\n# @ arguments = $(jobid)\n# @ queue", "$(jobid) has no value"),
        ("# @ queue\n# @ class = a", "no `# @ queue` follows"),
    ],
)
def test_what_is_dropped_is_named_with_its_line(header, message):
    result = read(f"#!/bin/sh\n{header}\n")
    assert result.status == 0
    assert re.search(f"job.sh, line 3: warning: .*{re.escape(message)}", result.said), result.said


@pytest.mark.parametrize("prefix", ["#PBS -N", "#SBATCH -J", "#BSUB -J"])
def test_a_directive_after_the_first_command_is_reported_and_not_read(prefix):
    result = read(f"{prefix} early\ndate\n{prefix} late\n")
    assert result.answer["request"]["name"] == "early"
    assert "line 3: warning" in result.said


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("#PBS -l walltime=1h", "not a length of time"),
        ("#PBS -l walltime = 1:00:00", "belongs to no option"),
        ("#PBS -l nodes=2:ppn=x", "ppn must be a whole number"),
        ("#PBS -N -j oe", "its value is missing"),
        ("#PBS \u2013N a", "typographic dash"),
        ("#PBS -N \u201ca\u201d", "typographic quote"),
        ("#PBS -a 02301200", "not a real date"),
        ("#SBATCH -J 'a", "quote is not closed"),
        ("#SBATCH -n $N", "variables are not expanded"),
        ("#SBATCH --mem=4 GB", "belongs to no option"),
        ("#SBATCH --mail-type=START", "not one of BEGIN"),
        ("#SBATCH --n=2", "could be any of"),
        ("#SBATCH -N 2 -n 9 --ntasks-per-node=4", "do not fit"),
        ("#SBATCH -d afterok:1?afterok:2", "one of several"),
        ("#SBATCH -w n[1-999999999]", "over the limit"),
        ("#SBATCH -t 99999-0", "over the limit"),
        ("#$ -l h_rt=1:30", "ambiguous"),
        ("#$ -pe smp", "its value is missing"),
        ("#BSUB -W 1:00:00", "not a length of time"),
        ("#BSUB -w 'done(a) || done(b)'", "cannot wait for"),
        ("# @ dependency = (nothing == 0)\n# @ queue", "no earlier step named nothing"),
        ("# @ dependency = (a == 3)\n# @ queue", "cannot wait for"),
        ("# @ class long\n# @ queue", "has no ="),
        pytest.param("#PBS -N " + "a" * 20_000, "at most", id="long"),
    ],
)
def test_a_malformed_directive_is_refused_with_its_line(line, message):
    result = read(f"#!/bin/sh\n{line}\n")
    assert (result.status, result.answer) == (1, {})
    assert re.search(f"job.sh, line 2: .*{re.escape(message)}", result.said), result.said


def test_every_fault_is_reported_at_once():
    assert re.findall(r"line (\d)", read("#SBATCH -n x\n#SBATCH -J a\n#SBATCH -t y\n").said) == ["1", "3"]


def test_flags_win_over_directives():
    header = "#SBATCH -N 2 --ntasks-per-node=2 -c 2 -t 10 -J a -o out --mem=1G -p big"
    understood = request(header, "-p", "3", "-t", "90s", "-N", "b", "-e", "err", "-l", "mem=2gb")
    expected = {"processors": 3, "nodes": None, "ppn": None, "nodespec": None, "cpus_per_task": None, "name": "b"}
    expected |= {"wall_seconds": 90, "join": None, "memory_bytes": 2 * GB, "memory_scope": "job", "queue": "big"}
    assert {key: understood[key] for key in expected} == expected


@pytest.mark.parametrize(
    "comment", ["# @param x the size", "# @author = me", "#$HOME/bin/old -x", "#$ ls", "##PBS -N a"]
)
def test_an_ordinary_comment_is_no_directive(comment):
    result = read(f"#!/bin/sh\n{comment}\n")
    assert result.status == 2
    assert "give the number of processors" in result.said


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace(" ", "\t").replace("\n", "  \n"),
        lambda text: b"# caf\xe9\n" + text.encode(),
    ],
)
def test_a_script_reads_the_same_however_it_was_saved(save):
    understood = read(save("#PBS -l nodes=2:ppn=3\n#PBS -N a\necho\n")).answer["request"]
    assert (understood["processors"], understood["name"]) == (6, "a")


def test_empty_utf_16_and_huge_scripts_are_refused_by_name():
    assert "is empty" in read("").said
    assert "UTF-16" in read("#PBS -N a\n".encode("utf-16")).said
    assert "over the limit of 4mb" in read("#PBS -N a\n" + "echo\n" * 1_000_000).said


READERS = {
    "#PBS ": [*pbs._OPTIONS, "-l"],
    "#$ -cwd ": [*grid_engine._OPTIONS, "-l", "-q"],
    "#BSUB ": list(lsf._OPTIONS),
    "#SBATCH ": [name for name, option in slurm._OPTIONS.items() if option],
    "# @ queue\n# @ ": [f"{keyword} =" for keyword in loadleveler._KEYWORDS],
}
PIECES = [
    *"019-:,=[]()%+#'\"\\/$ *.a\u0663",
    "999999999",
    "select=",
    "nodes=",
    "mem=",
    "h_rt=",
    "span[",
    "depend=",
    "now",
]


@pytest.mark.parametrize("prefix", READERS)
@settings(max_examples=150)
@given(data=st.data())
def test_no_value_gives_a_traceback(prefix, data):
    value = "".join(data.draw(st.lists(st.sampled_from(PIECES), max_size=6)))
    result = read(f"{prefix}{data.draw(st.sampled_from(READERS[prefix]))} {value}\n\n# @ queue\n")
    assert result.status == 0 or (result.status == 1 and ", line " in result.said), result.said


def test_the_examples_in_the_table_of_directives_are_read_without_a_warning():
    text = (ROOT / "docs" / "migrating.md").read_text().partition("## What maps to what")[2].partition("\n## ")[0]
    rows = [line.split("|")[2:7] for line in text.splitlines() if line.startswith("|")][2:]
    forms = ["#PBS {}", "#SBATCH {}", "#$ {}", "#BSUB {}", "# @ step_name = a\n# @ queue\n# @ {}\n# @ queue"]
    headers = [
        form.format(example)
        for row in rows
        for form, cell in zip(forms, row, strict=True)
        for example in re.findall("`([^`]+)`", cell)
    ]
    assert len(headers) > 100
    assert {header: said for header in headers if (said := read(header).said)} == {}
