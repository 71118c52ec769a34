"""The manual's links lead somewhere, and its shell examples are commands that modfs accepts."""

import re
import shlex

import click
import pytest

from modfs.cli.app import cli
from tests.test_docs import PAGES

SHELL = re.compile(r"^```(?:sh|console)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:^|^\$ |\| |\$\()modfs ((?:'[^']*'|[^|&#)\n])+)", re.MULTILINE)
COMMANDS = sorted(
    {
        command.strip()
        for page in PAGES
        for block in SHELL.findall(page.read_text())
        for command in COMMAND.findall(block.replace("\\\n", " "))
    }
)


def test_the_manual_has_commands():
    assert len(COMMANDS) > 20


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_in_the_manual_parses(line):
    command, words = cli, shlex.split(line)
    while isinstance(command, click.Group):
        command = command.get_command(click.Context(command), words.pop(0))
    assert command is not None
    command.make_context("modfs", words)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_that_exist(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
