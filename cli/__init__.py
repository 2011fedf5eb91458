"""The `latentpilot` command. It parses and prints; the work is done by the library."""

import sys

from .commands import app
from .info import answer_at_once


def main() -> None:
    answer_at_once(sys.argv[1:])
    app(prog_name="latentpilot")
