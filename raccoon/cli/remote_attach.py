"""The master's end of a `cmsubmit -I` that was typed on another host. Internal.

python -m raccoon.cli.remote_attach HOME JOB quiet|loud
"""

import sys

from raccoon.cli.command import connect, run
from raccoon.cli.interactive import attach

if __name__ == "__main__":
    sys.argv[0] = "cmsubmit"
    run(lambda: attach(connect(), sys.argv[2], quiet=sys.argv[3] == "quiet"))
