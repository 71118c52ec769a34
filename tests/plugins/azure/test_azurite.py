"""What is particular to Azure, on Azurite. The suite and the faults run in tests/servers."""

import base64
import gzip
import hashlib
import os
import re
import threading
import time
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from azure.storage.blob import ContentSettings, generate_container_sas

import modfs
from modfs import Capability, errors
from modfs.abi import WriteMode, WriteOptions
from modfs.files.location import locate
from modfs_azure import container as container_module
from modfs_azure import copying
from modfs_azure.filesystem import AzureFileSystem
from tests.plugins.azure.hierarchy import hierarchical
from tests.servers.faults import fails, flips_reply, flips_request, loses_reply
from tests.servers.relay import Reply
from tests.servers.stores import ACCOUNT, ACCOUNT_KEY

pytestmark = pytest.mark.servers

PART = 1024
LARGE, OTHER = os.urandom(3 * PART + 5), os.urandom(3 * PART + 7)
BLOCK, COMMIT = "PUT .*comp=block&", "PUT .*comp=blocklist"


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(AzureFileSystem, "part_size", lambda self, number, size_hint: PART)
    monkeypatch.setattr(copying, "_BLOCK_SIZE", PART // 8)


def names(sdk):
    return [blob.name for blob in sdk.list_blobs(include=["uncommittedblobs"])]


def staging(uri, data=LARGE, *arguments, **options):
    """Return a writer whose first blocks are on the server."""
    writer = locate(uri).open_write(*arguments, **options)
    writer.write(memoryview(bytearray(data)))  # Which, unlike bytes, cannot be sent again.
    for sender in threading.enumerate():
        if sender.name == "modfs-upload":
            sender.join()
    return writer


# Writing.


@pytest.mark.parametrize("data", [b"small", LARGE], ids=["small", "large"])
def test_other_programs_read_what_modfs_wrote_with_its_type(container, sdk, data):
    modfs.write_bytes(f"{container}/page.html", data)
    blob = sdk.download_blob("page.html")
    assert (blob.readall(), blob.properties.content_settings.content_type) == (data, "text/html")


@pytest.mark.parametrize(
    ("data", "step"), [(b"small", "PUT"), (LARGE, BLOCK)], ids=["small", "large"]
)
def test_server_refuses_damaged_bytes_and_they_are_sent_again(container, relay, sdk, data, step):
    relay.on(step, flips_request)
    modfs.write_bytes(f"{container}/file", data)
    assert relay.is_spent
    assert sdk.download_blob("file").readall() == data


@pytest.mark.parametrize(
    ("condition", "expected"),
    [("none", errors.Unavailable), ("create", errors.AlreadyExists), ("version", errors.Changed)],
)
def test_writer_whose_blocks_a_rival_discarded_gets_a_true_error(container, condition, expected):
    uri, terms = f"{container}/file", {}
    if condition == "version":
        modfs.write_bytes(uri, b"old")
        terms["if_version"] = modfs.stat(uri).version
    writer = staging(
        uri, LARGE, WriteMode.CREATE if condition == "create" else WriteMode.REPLACE, **terms
    )
    modfs.write_bytes(uri, OTHER)
    with pytest.raises(expected), writer:
        pass
    assert modfs.read_bytes(uri) == OTHER


def test_write_bytes_outlives_a_rivals_commit(container, relay):
    def overtaken(request, forward):
        modfs.write_bytes(f"{container}/file", OTHER)
        return forward(request)

    relay.on(COMMIT, overtaken)
    modfs.write_bytes(f"{container}/file", LARGE)
    assert modfs.read_bytes(f"{container}/file") == LARGE
    assert len(relay.seen(COMMIT)) == 3


@pytest.mark.parametrize("foreign", [b"x" * 12, b"\xff" * 48, b"y" * 64])
def test_blocks_that_another_tool_left_do_not_stop_a_write(container, sdk, foreign):
    stage = sdk.get_blob_client("file")._client.block_blob.stage_block  # Takes binary ids too.
    stage(base64.b64encode(foreign).decode(), 4, b"left")
    modfs.write_bytes(f"{container}/file", LARGE)
    assert modfs.read_bytes(f"{container}/file") == LARGE


def test_ids_too_short_to_be_unique_are_not_imitated(container, sdk):
    sdk.get_blob_client("file").stage_block("1", b"left")
    with pytest.raises(errors.FailedPrecondition, match="another program"):
        modfs.write_bytes(f"{container}/file", LARGE)


@pytest.mark.parametrize("data", [b"", b"small"])
def test_staged_blocks_are_no_file(container, data):
    uri = f"{container}/file"
    staging(uri)
    assert (modfs.exists(uri), modfs.listdir(container)) == (False, [])
    with pytest.raises(errors.NotFound):
        modfs.remove(uri)
    with modfs.open(uri, "xb") as file:
        file.write(data)
    assert modfs.read_bytes(uri) == data


# Blocks that are left over.


def test_abort_deletes_its_blocks(container, sdk):
    writer = staging(f"{container}/file")
    assert names(sdk) == ["file"]
    writer.abort()
    assert names(sdk) == []


def test_abort_spares_the_old_file(container):
    modfs.write_bytes(uri := f"{container}/file", b"")
    before = modfs.stat(uri)
    staging(uri).abort()
    assert modfs.stat(uri) == before


def test_abort_spares_the_blocks_of_a_rival(container, relay):
    with staging(f"{container}/file", OTHER):
        staging(f"{container}/file").abort()
    assert relay.seen("DELETE .*/file") == []
    assert modfs.read_bytes(f"{container}/file") == OTHER


def test_file_that_is_published_during_an_abort_stays(container, relay, sdk):
    def overtaken(request, forward):
        sdk.upload_blob("file", b"rival", overwrite=True)
        return forward(request)

    relay.on("DELETE .*/file", overtaken)
    staging(f"{container}/file").abort()
    assert relay.is_spent
    assert modfs.read_bytes(f"{container}/file") == b"rival"


def test_blocks_are_never_deleted_on_a_server_that_ignores_conditions(container, sdk):
    modfs.configure(container, conditional_delete=False)
    staging(f"{container}/file").abort()
    assert locate(container).sweep(-1) == []
    assert names(sdk) == ["file"]


def test_sweep_takes_only_our_old_blocks_in_one_directory(container, sdk, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda now=time.time: now() - 7200)
        for name in "d/old", "d/below/old", "d/slow":
            staging(f"{container}/{name}")
    for name in "d/slow", "d/fresh":
        staging(f"{container}/{name}")
    sdk.get_blob_client("d/foreign").stage_block("1", b"left")
    sdk.upload_blob("d/empty", b"")
    sdk.get_blob_client("d/log").create_append_blob()
    before, place = names(sdk), locate(f"{container}/d")
    (found,) = place.sweep(3600, dry_run=True)
    assert (found.name, found.stat.size, names(sdk)) == (".modfs-blocks-old", 3 * PART, before)
    assert place.sweep(3600) == [found]
    assert names(sdk) == [name for name in before if name != "d/old"]


# Reading.


@pytest.mark.parametrize("data", [b"small", LARGE], ids=["small", "large"])
def test_whole_read_is_checked(container, relay, data):
    modfs.write_bytes(uri := f"{container}/file", data)
    relay.on("GET", flips_reply)
    assert modfs.read_bytes(uri) == data
    relay.always("GET [^?]*$", flips_reply)
    with pytest.raises(errors.DataLoss):
        modfs.read_bytes(uri)


@pytest.mark.parametrize("edited", [b"rate=2", b"rate=0.5"])
def test_edit_that_keeps_our_metadata_is_not_damage(container, sdk, edited):
    modfs.write_bytes(uri := f"{container}/file", b"rate=1")
    metadata = sdk.get_blob_client("file").get_blob_properties().metadata
    sdk.upload_blob("file", edited, overwrite=True, metadata=metadata)
    assert modfs.read_bytes(uri) == edited
    assert modfs.stat(uri).checksum == ("md5", hashlib.md5(edited).hexdigest())


def test_edit_in_blocks_that_keeps_our_metadata_is_not_damage(container, sdk):
    modfs.write_bytes(uri := f"{container}/file", LARGE)
    blob = sdk.get_blob_client("file")
    blob.stage_block("theirs", LARGE[::-1])
    blob.commit_block_list(["theirs"], metadata=blob.get_blob_properties().metadata)
    assert modfs.read_bytes(uri) == LARGE[::-1]
    with modfs.open(uri, "rb") as file:
        assert file.read(100) + file.read() == LARGE[::-1]


@pytest.mark.parametrize("data", [b"", b"small", LARGE], ids=["empty", "small", "large"])
def test_listing_and_stat_agree(container, data):
    modfs.write_bytes(f"{container}/file", data)
    (entry,) = locate(container).list_dir()
    assert entry.stat == modfs.stat(f"{container}/file")
    assert entry.stat.checksum.algorithm == "crc32c"


def test_gzip_encoded_blob_reads_as_its_stored_bytes(container, sdk):
    stored = gzip.compress(b"text" * 100)
    sdk.upload_blob("file", stored, content_settings=ContentSettings(content_encoding="gzip"))
    assert modfs.read_bytes(f"{container}/file") == stored
    assert modfs.read_bytes(f"{container}/file", 5, 9) == stored[5:14]


@pytest.mark.parametrize("kind", ["AppendBlob", "PageBlob"])
def test_other_kinds_of_blob_can_be_read(container, sdk, kind):
    sdk.upload_blob("file", LARGE[:512], blob_type=kind)
    assert modfs.read_bytes(f"{container}/file") == LARGE[:512]


def test_common_calls_take_one_request(container, relay):
    uri = f"{container}/file"
    for call in [
        lambda: modfs.write_bytes(uri, b"x"),
        lambda: modfs.read_bytes(uri),
        lambda: modfs.stat(uri),
    ]:
        relay.clear()
        call()
        assert len(relay.requests) == 1
    assert not modfs.exists(f"{container}/missing")
    assert len(relay.requests) == 3


# Directories.

MARKERS = {
    "service": ("dir", {"hdi_isfolder": "true"}),
    "capitals": ("dir", {"Hdi_isfolder": "true"}),
    "adlfs": ("dir", {"is_directory": "true"}),
    "slash": ("dir/", {}),
}


@pytest.mark.parametrize(("marker", "metadata"), MARKERS.values(), ids=MARKERS)
def test_marker_of_any_tool_is_a_directory(container, sdk, marker, metadata):
    uri = f"{container}/top/dir"
    sdk.upload_blob(f"top/{marker}", b"", metadata=metadata)
    sdk.upload_blob("top/dir-neighbour", b"")
    assert modfs.is_dir(uri)
    assert modfs.listdir(uri) == []
    assert [row[1:] for row in modfs.walk(f"{container}/top")] == [
        (["dir"], ["dir-neighbour"]),
        ([], []),
    ]
    for call in modfs.read_bytes, modfs.remove:
        with pytest.raises(errors.IsADirectory):
            call(uri)
    modfs.rmdir(uri)
    assert names(sdk) == ["top/dir-neighbour"]


def test_directory_is_found_behind_a_neighbour_that_sorts_first(container, sdk):
    for name in "a-b", "a/b", "c-d":
        sdk.upload_blob(name, b"")
    assert (modfs.is_dir(f"{container}/a"), modfs.exists(f"{container}/c")) == (True, False)


def test_rmtree_takes_both_kinds_of_marker(container, sdk):
    for name in "dir", "dir/", "dir/sub", "dirt":
        sdk.upload_blob(name, b"", metadata={"hdi_isfolder": "true"})
    sdk.upload_blob("dir/sub/file", b"data")
    modfs.rmtree(f"{container}/dir")
    assert names(sdk) == ["dirt"]


def test_file_that_replaces_a_folder_during_rmdir_stays(container, relay, sdk):
    def overtaken(request, forward):
        sdk.upload_blob("dir", b"file", overwrite=True)
        return forward(request)

    sdk.upload_blob("dir", b"", metadata={"hdi_isfolder": "true"})
    relay.on("DELETE", overtaken)
    modfs.rmdir(f"{container}/dir")
    assert modfs.read_bytes(f"{container}/dir") == b"file"


def test_hierarchical_account_keeps_directories_until_they_are_removed(container, relay, sdk):
    relay.otherwise = hierarchical(sdk)
    assert Capability.LASTING_DIRECTORIES in modfs.capabilities(container)
    modfs.write_bytes(f"{container}/a/b/file", LARGE)
    modfs.mkdir(f"{container}/a/c")
    modfs.remove(f"{container}/a/b/file")
    assert (modfs.listdir(f"{container}/a"), modfs.listdir(f"{container}/a/b")) == (["b", "c"], [])
    modfs.rmdir(f"{container}/a/b")
    assert names(sdk) == ["a", "a/c"]
    for number in range(34):
        modfs.write_bytes(f"{container}/a/c/d/{number}", b"")
    modfs.rmtree(f"{container}/a")
    assert names(sdk) == []


def test_rmtree_deletes_in_batches(container, relay, sdk, monkeypatch):
    monkeypatch.setattr(container_module, "_BATCH", 16)
    for number in range(40):
        sdk.upload_blob(f"dir/{number} é%+", b"")
    modfs.rmtree(f"{container}/dir")
    assert (names(sdk), len(relay.seen("comp=batch")), relay.seen("DELETE")) == ([], 3, [])


def test_rmtree_reports_the_one_blob_that_a_batch_could_not_delete(container, sdk):
    for number in range(40):
        sdk.upload_blob(f"dir/{number}", b"")
    sdk.get_blob_client("dir/7").create_snapshot()
    with pytest.raises(errors.FailedPrecondition, match=r"1 file .*SnapshotsPresent"):
        modfs.rmtree(f"{container}/dir")
    assert names(sdk) == ["dir/7"]


# Copies.


@pytest.fixture
def blocks_from_url(relay, sdk):
    """Play Put Block From URL, which Azurite lacks."""

    def action(request, forward):
        if not (source := request.header("x-ms-copy-source")):
            return forward(request)
        start, last = map(int, re.findall(r"\d+", request.header("x-ms-source-range")))
        blob = sdk.download_blob(unquote(urlsplit(source).path.split("/", 3)[3]))
        if blob.properties.etag != request.header("x-ms-source-if-match"):
            return fails(412, "CannotVerifyCopySource")(request, forward)
        target = urlsplit(request.path)
        name = base64.b64decode(parse_qs(target.query)["blockid"][0]).decode()
        sdk.get_blob_client(target.path.split("/", 3)[3]).stage_block(
            name, blob.readall()[start : last + 1]
        )
        return Reply(201)

    relay.always(BLOCK, action)


@pytest.fixture(params=["at once", "in blocks"])
def source(request, container, relay):
    """A file that the server will copy in one of its two ways."""
    modfs.write_bytes(f"{container}/source é", LARGE)
    if request.param == "in blocks":
        request.getfixturevalue("blocks_from_url")
    relay.requests.clear()
    return f"{container}/source é"


def copy(source, target, mode=WriteMode.REPLACE, progress=lambda count: None, **terms):
    source, target = locate(source), locate(target)
    target.fs.copy_from(source.fs, source.path, target.path, WriteOptions(mode, **terms), progress)


def test_copy_stays_on_the_server_and_keeps_the_checksum(container, relay, source):
    counts = []
    copy(source, f"{container}/copy", progress=counts.append)
    assert [request for request in relay.requests if request.header("x-ms-range")] == []
    assert sum(counts) == len(LARGE)
    assert modfs.read_bytes(f"{container}/copy") == LARGE
    assert modfs.stat(f"{container}/copy").checksum == modfs.stat(source).checksum


def test_copy_holds_to_its_condition(container, source):
    modfs.write_bytes(target := f"{container}/copy", b"old")
    with pytest.raises(errors.AlreadyExists):
        copy(source, target, WriteMode.CREATE)
    with pytest.raises(errors.Changed):
        copy(source, target, if_version="0x1")
    assert modfs.read_bytes(target) == b"old"
    copy(source, target, if_version=modfs.stat(target).version)
    assert modfs.read_bytes(target) == LARGE


def test_copy_takes_only_the_version_that_it_began_with(container, relay, sdk, source):
    def then_replace(request, forward):
        reply = forward(request)
        sdk.upload_blob("source é", OTHER, overwrite=True)
        return reply

    relay.on("HEAD .*/source", then_replace)
    with pytest.raises(errors.Changed) as raised:
        copy(source, f"{container}/copy")
    assert (raised.value.uri, names(sdk)) == (source, ["source é"])


def test_source_that_changes_between_blocks_is_changed(container, sdk, blocks_from_url):
    sdk.upload_blob("source", LARGE)
    with pytest.raises(errors.Changed):
        copy(
            f"{container}/source",
            f"{container}/copy",
            progress=lambda count: sdk.upload_blob("source", OTHER, overwrite=True),
        )
    assert names(sdk) == ["source"]


def test_copy_outlives_a_rivals_commit(container, relay, sdk, blocks_from_url):
    def overtaken(request, forward):
        sdk.upload_blob("copy", b"rival", overwrite=True)
        sdk.get_blob_client("copy").commit_block_list([])
        return forward(request)

    sdk.upload_blob("source", LARGE)
    relay.on(COMMIT, overtaken)
    counts = []
    copy(f"{container}/source", f"{container}/copy", progress=counts.append)
    assert (modfs.read_bytes(f"{container}/copy"), sum(counts)) == (LARGE, len(LARGE))
    assert len(relay.seen(COMMIT)) == 2


def test_create_by_copy_whose_reply_is_lost_succeeds(container, relay, source):
    relay.on(r"PUT .*/copy($|\?comp=blocklist)", loses_reply())
    copy(source, f"{container}/copy", WriteMode.CREATE)
    assert modfs.read_bytes(f"{container}/copy") == LARGE
    assert len(relay.seen(r"PUT .*/copy($|\?comp=blocklist)")) == 1


def test_copy_goes_through_the_client_if_the_server_may_not_read(container, relay, sdk):
    def firewall(request, forward):
        is_copy = request.header("x-ms-copy-source")
        return (
            fails(403, "CannotVerifyCopySource")(request, forward) if is_copy else forward(request)
        )

    sdk.upload_blob("source", LARGE)
    relay.otherwise = firewall
    modfs.copy(f"{container}/source", f"{container}/copy")
    assert modfs.read_bytes(f"{container}/copy") == LARGE


# Who calls.


def test_azurite_passes_the_probe_which_leaves_nothing(container, sdk):
    conditions = Capability.EXCLUSIVE_CREATE | Capability.CONDITIONAL_WRITE
    assert conditions in modfs.capabilities(container)
    assert names(sdk) == []


def test_sas_token_is_enough_for_a_checkpoint_a_copy_and_rmtree(azurite, sdk, name):
    expiry = datetime.now(UTC) + timedelta(hours=1)
    token = generate_container_sas(ACCOUNT, name, ACCOUNT_KEY, permission="rwdl", expiry=expiry)
    modfs.configure(
        root := f"abfs://{name}", endpoint=azurite.account_url, sas_token=token, concurrency=1
    )
    for step in 1, 2:
        modfs.checkpoint.save(f"{root}/a", {"step": step, "bytes": LARGE}, overwrite=True)
    modfs.copytree(f"{root}/a", f"{root}/b")
    assert modfs.checkpoint.load(f"{root}/b")["step"] == 2
    modfs.rmtree(root)
    assert names(sdk) == []


def test_public_container_can_be_read_anonymously(azurite, sdk, name):
    sdk.set_container_access_policy({}, public_access="container")
    sdk.upload_blob("file", b"public")
    modfs.configure(root := f"az://{name}", endpoint=azurite.account_url, anonymous=True)
    assert (modfs.listdir(root), modfs.read_bytes(f"{root}/file")) == (["file"], b"public")
    with pytest.raises(errors.PermissionDenied):
        modfs.write_bytes(f"{root}/file", b"")


def test_two_spellings_of_a_file_are_one_file(azurite, relay, container, name):
    text = azurite.behind(relay).connection_string
    modfs.configure(
        other := f"abfss://{name}@{ACCOUNT}.dfs.core.windows.net", connection_string=text
    )
    modfs.write_bytes(f"{container}/file", b"data")
    modfs.move(f"{container}/file", f"{other}/file")
    assert modfs.read_bytes(f"{other}/file") == b"data"
