"""Run the command line in this process."""

from typer.testing import CliRunner

from app.cli.application import cli


def run_cli(*arguments):
    """Run the `fiberpilot` command with `arguments`, and return its exit code and output. Exceptions propagate."""
    return CliRunner().invoke(cli, list(arguments), catch_exceptions=False)
