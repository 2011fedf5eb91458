"""The `latentpilot` command. It parses and prints; the work is done by the library."""

from .commands import app


def main() -> None:
    app(prog_name="latentpilot")
