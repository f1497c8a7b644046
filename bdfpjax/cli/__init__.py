"""The `bdfpjax` command."""

from bdfpjax.cli.commands import main

__all__ = ["main"]
