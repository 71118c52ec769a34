"""Each fault strikes each request of each operation, which still takes effect exactly once."""

import time

import pytest

import modfs
from modfs.errors import Changed, DataLoss, ResourceExhausted, Unavailable
from tests.servers import faults
from tests.servers.operations import (
    BEFORE,
    FAULTS,
    LARGE,
    OPERATIONS,
    SMALL,
    assert_takes_effect_once,
    plant,
    stored,
)
from tests.servers.relay import Reply, passes

pytestmark = pytest.mark.servers


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_takes_effect_once(server, relay, root, name, fault):
    assert_takes_effect_once(server, relay, root, name, fault)


@pytest.fixture
def impatient(server, root):
    """Plant the usual objects, and make modfs give up soon."""
    plant(root, BEFORE)
    modfs.configure(server.root, retry_deadline=0.2)
    modfs.capabilities(root)
    yield
    modfs.configure(server.root, retry_deadline=None)
    modfs.capabilities(root)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("fault", ["throttled", "bad-gateway", "reset"])
def test_outage_is_an_error_that_finds_nothing_missing(server, relay, root, fault):
    relay.otherwise = FAULTS[fault](relay)
    try:
        for operation in OPERATIONS.values():
            with pytest.raises((Unavailable, ResourceExhausted)):
                operation.call(root)
    finally:
        relay.otherwise = passes
    assert stored(server, root) == BEFORE


@pytest.mark.parametrize("data", [SMALL, LARGE], ids=["small", "large"])
def test_bytes_that_are_always_damaged_are_neither_stored_nor_returned(server, relay, root, data):
    plant(root, {"a": data})
    relay.always("", faults.flips_data)
    with pytest.raises(DataLoss):
        modfs.write_bytes(f"{root}/a", data[::-1])
    with pytest.raises(DataLoss):
        modfs.read_bytes(f"{root}/a")
    is_intact = stored(server, root) == {"a": data}
    assert is_intact


def test_rename_spares_a_source_that_was_replaced_meanwhile(server, relay, root):
    def replace_source(request, forward):
        reply = forward(request)
        modfs.write_bytes(f"{root}/a", b"newer")
        return reply

    plant(root, BEFORE)
    relay.on("^PUT .*/b$", replace_source)
    with pytest.raises(Changed):
        modfs.rename(f"{root}/a", f"{root}/b")
    assert stored(server, root)["a"] == b"newer"


def test_remove_whose_reply_is_lost_spares_a_later_file(server, relay, root):
    plant(root, BEFORE)
    relay.on("^DELETE", faults.loses_reply(lambda: modfs.write_bytes(f"{root}/a", b"later")))
    modfs.remove(f"{root}/a")
    assert stored(server, root)["a"] == b"later"


def test_redirect_is_an_error_after_one_request(relay, root):
    relay.always("", lambda *_: Reply(301, b"", {"Location": "https://127.0.0.1:1/"}))
    with pytest.raises(Unavailable):
        modfs.write_bytes(f"{root}/a", SMALL)
    assert len(relay.requests) == 1


@pytest.mark.parametrize("data", [SMALL, LARGE], ids=["small", "large"])
def test_copy_that_another_tool_rewrites_with_its_metadata_is_not_damaged(server, root, data):
    if server.scheme != "s3":
        pytest.skip("Azure keeps the checksum of a copy")
    plant(root, {"a": data})
    modfs.copy(f"{root}/a", f"{root}/b")
    client = server.client(request_checksum_calculation="when_required")
    which = {"Bucket": server.bucket, "Key": f"{root.split('/')[-1]}/b"}
    client.put_object(**which, Body=data[::-1], Metadata=client.head_object(**which)["Metadata"])
    is_same = modfs.read_bytes(f"{root}/b") == data[::-1]
    assert is_same


@pytest.mark.parametrize("data", [SMALL, LARGE], ids=["small", "large"])
def test_copy_on_the_server_is_checked_when_it_is_read(relay, root, data):
    plant(root, {"a": data})
    modfs.copy(f"{root}/a", f"{root}/b")
    modfs.copy(f"{root}/b", f"{root}/c")
    relay.on("^GET", faults.flips_data)
    is_same = modfs.read_bytes(f"{root}/c") == data
    assert is_same
    assert relay.is_spent


def test_silent_connection_is_given_up_and_the_request_repeated(server, relay):
    root = server.with_new_bucket().root
    modfs.configure(root, timeout=1, retry_delay=0.001)
    hung_up = []

    def stall(request, forward):
        time.sleep(30)
        hung_up.append(request)

    relay.on("PUT .*/file", stall)
    relay.on("GET .*/file", stall)
    modfs.write_bytes(f"{root}/file", SMALL)
    assert modfs.read_bytes(f"{root}/file") == SMALL
    assert relay.is_spent
    assert not hung_up
