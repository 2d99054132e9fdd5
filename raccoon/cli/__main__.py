"""`python -m raccoon.cli` is `raccoon`, for processes that must start this very installation."""

import sys

from raccoon.cli.raccoon import main

sys.argv[0] = "raccoon"
main()
