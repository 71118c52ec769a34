"""The manual's commands, signatures, links and lists agree with what is there."""

import inspect
import re
import shlex
from importlib import metadata

import click
import pytest

from modfs import checkpoint
from modfs.cli.app import cli
from tests.test_docs import CHECKOUT, PAGES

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


def first_cells(name):
    """Return the code that opens each row of a page's tables."""
    return re.findall(r"^\| `([^`]*)`", (CHECKOUT / "docs" / name).read_text(), re.MULTILINE)


def commands_in(group):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from (f"{name} {inner}" for inner in commands_in(command))
        else:
            yield name


def test_the_command_line_page_has_a_row_for_every_command():
    commands = set(commands_in(cli))
    assert {"ls", "checkpoint gc", "gcs-server"} <= commands
    rows = {re.split(r" [^a-z]", cell)[0] for cell in first_cells("cli.md")}
    assert commands - rows == set()


@pytest.mark.parametrize(
    ("page", "owner"),
    [("checkpoints.md", checkpoint), ("training.md", checkpoint.Manager)],
    ids=["checkpoint", "Manager"],
)
def test_a_table_of_calls_gives_their_real_signatures(page, owner):
    calls = [cell for cell in first_cells(page) if re.fullmatch(r"\w+\([^.]*\)", cell)]
    assert calls
    for call in calls:
        name = call.partition("(")[0]
        parameters = inspect.signature(getattr(owner, name)).parameters.values()
        bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
        assert call == f"{name}{inspect.Signature(bare)}"


def test_the_page_of_extension_points_names_every_group_and_hook():
    groups = {entry.group for entry in metadata.distribution("modfs").entry_points}
    source = "".join(path.read_text() for path in CHECKOUT.glob("modfs/**/*.py"))
    hooks = set(re.findall(r"def (modfs_\w+)", source))
    names = {group for group in groups if group.startswith("modfs.")} | hooks
    assert {"modfs.commands", "modfs_ops"} <= names
    page = (CHECKOUT / "docs/extending.md").read_text()
    assert {name for name in names if f"`{name}`" not in page} == set()


def test_the_index_lists_every_page():
    index = CHECKOUT / "docs/README.md"
    listed = set(re.findall(r"^\| \[.*?\]\((.*?)\)", index.read_text(), re.MULTILINE))
    assert listed == {page.name for page in CHECKOUT.glob("docs/*.md") if page != index}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_links_lead_to_files_and_headings_that_exist(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
