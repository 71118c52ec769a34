import pytest
from click.testing import CliRunner

import modfs
from modfs.cli import operands
from modfs.cli.app import cli


def command(*words):
    """Return a function that runs a command, and raises the first error that it reports."""

    def run(source, target):
        errors = []
        report = operands.Failures.report
        modfs.makedirs(target)
        arguments = [word.format(modfs.escape(source)) for word in words]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                operands.Failures, "report", lambda self, e: (errors.append(e), report(self, e))
            )
            result = CliRunner().invoke(cli, [*arguments, target])
        if errors or result.exit_code:
            assert result.exit_code == 1
            raise [*errors, result.exception][0]

    return run


WAYS = {
    "sync": modfs.sync,
    "copytree": modfs.copytree,
    "move": modfs.move,
    "cp -r": command("cp", "-r", "{}/."),
    "cp *": command("cp", "-r", "{}/*"),
    "mv *": command("mv", "{}/*"),
}


@pytest.fixture(params=WAYS)
def transfer(request):
    """Each way to bring what one directory holds into another."""
    return WAYS[request.param]
