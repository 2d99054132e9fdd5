"""Run a crash campaign and judge it: python -m tools.crash --kills 1000 --seed 1"""

import argparse
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from tools.crash.campaign import Campaign
from tools.crash.check import faults


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.crash", description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1, help="fixes the choices; the timing still varies")
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="raccoon-crash-"))
    campaign = Campaign(folder, options.seed)
    with Progress(console=Console(stderr=True), transient=True) as progress:
        bar = progress.add_task("Killing", total=options.kills)
        evidence = campaign.run(options.kills, lambda: progress.advance(bar))
    print("kills:", dict(campaign.kills))
    print(f"jobs: {len(evidence.jobs)}", dict(Counter(job["state"] for job in evidence.jobs)))
    found = list(faults(evidence))
    print(f"faults: {len(found)}", *found, sep="\n")
    if found:
        print(f"The evidence is in {folder}")
        return 1
    shutil.rmtree(folder)
    return 0


sys.exit(main())
