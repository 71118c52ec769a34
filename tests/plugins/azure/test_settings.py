"""Where a request goes, and as whom. Microsoft's hosts are played by a proxy on loopback."""

import os
import pickle
import ssl

import pytest
from azure import identity
from azure.core.credentials import AzureNamedKeyCredential
from azure.core.exceptions import ClientAuthenticationError, ServiceRequestError

import modfs
from modfs import Capability
from modfs.errors import InvalidArgument, PermissionDenied, Unavailable
from modfs_azure.options import Options
from tests.network import proxies, tls
from tests.plugins.azure.mock import CONTENT, QUICK, SIGNATURE, TOKEN, Credential, adding
from tests.servers.faults import fails

KEY = "c2VjcmV0a2V5"
SAS = f"sv=2025-01-05&sig={SIGNATURE}"
ONE, TWO = "one.blob.core.windows.net", "two.blob.core.windows.net"
CHINA, ONELAKE = "one.blob.core.chinacloudapi.cn", "onelake.blob.fabric.microsoft.com"


def connection_string(account):
    return f"DefaultEndpointsProtocol=https;AccountName={account};AccountKey={KEY}"


@pytest.fixture(autouse=True)
def made(monkeypatch):
    """The credentials that modfs asked azure-identity for. None of the real ones ever runs."""
    made = []
    for kind in "DefaultAzureCredential", "ClientSecretCredential":

        def make(*arguments, kind=kind):
            made.append((kind, *arguments))
            return Credential()

        monkeypatch.setattr(identity, kind, make)
    return made


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return tls.Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture
def front(mock, authority, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", authority.bundle)
    with tls.TlsFront(mock.url, authority, [ONE, TWO, CHINA, ONELAKE, "127.0.0.1"]) as front:
        yield front


@pytest.fixture
def cloud(front, mock, monkeypatch):
    with proxies.HttpProxy(front.url) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        yield mock


def caller(request):
    if "sig=" in request.path:
        return "SAS"
    return (request.header("Authorization") or "nobody").partition(":")[0]


@pytest.mark.parametrize(
    ("origin", "host"),
    [
        ("az://{}@one", ONE),
        ("abfs://{}@one.dfs.core.windows.net", ONE),
        ("abfss://{}@two.dfs.core.windows.net", TWO),
        ("az://{}@one.blob.core.windows.net", ONE),
        ("abfs://{}@one.dfs.core.chinacloudapi.cn", CHINA),
        ("abfss://{}@onelake.dfs.fabric.microsoft.com", ONELAKE),
    ],
)
def test_uri_may_name_the_account(cloud, name, origin, host):
    assert modfs.read_bytes(f"{origin.format(name)}/a b/c") == CONTENT
    (request,) = cloud.requests
    assert (request.header("Host"), request.path) == (host, f"/{name}/a%20b/c")


@pytest.mark.parametrize(
    "authority", ["data@one.dfs.example.test", "data@one.dfs.core.windows.net.test", "a?b", "a@b#"]
)
def test_uri_cannot_send_a_token_to_another_host(authority, made):
    with pytest.raises(InvalidArgument, match="set the option endpoint"):
        modfs.stat(f"abfs://{authority}/file")
    assert made == []


BEARER = f"Bearer {TOKEN}"
PRINCIPAL = {"TENANT_ID": "tenant", "CLIENT_ID": "client", "CLIENT_SECRET": "secret"}
FROM_VARIABLES = {
    "connection string": ({"CONNECTION_STRING": connection_string("one")}, "SharedKey one"),
    "connection string and endpoint": (
        {"CONNECTION_STRING": connection_string("one"), "SERVICE_ENDPOINT": f"https://{TWO}"},
        "SharedKey one",
    ),
    "key": ({"ACCOUNT_NAME": "one", "ACCOUNT_KEY": KEY}, "SharedKey one"),
    "key as the az command has it": ({"ACCOUNT": "one", "KEY": KEY}, "SharedKey one"),
    "SAS": ({"ACCOUNT_NAME": "one", "SAS_TOKEN": f"?{SAS}"}, "SAS"),
    "anonymous": ({"ACCOUNT_NAME": "one", "ANON": "true"}, "nobody"),
    "not anonymous": ({"ACCOUNT_NAME": "one", "ANON": "False"}, BEARER),
    "principal": ({"ACCOUNT_NAME": "one", **PRINCIPAL}, BEARER),
    "empty ones": ({"ACCOUNT_NAME": "one", "CONNECTION_STRING": "", "ACCOUNT_KEY": ""}, BEARER),
}


def export(monkeypatch, variables):
    for variable, value in variables.items():
        monkeypatch.setenv(f"AZURE_STORAGE_{variable}", value)


@pytest.mark.parametrize(("variables", "expected"), FROM_VARIABLES.values(), ids=FROM_VARIABLES)
def test_standard_variables_say_who_calls(cloud, name, monkeypatch, made, variables, expected):
    export(monkeypatch, variables)
    modfs.stat(f"az://{name}/file")
    assert [(r.header("Host"), caller(r)) for r in cloud.requests] == [(ONE, expected)]
    if "CLIENT_ID" in variables:
        assert made == [("ClientSecretCredential", "tenant", "client", "secret")]
    else:
        assert made == [("DefaultAzureCredential",)] * (expected == BEARER)


FROM_OPTIONS = {
    "connection string": ({"connection_string": connection_string("one")}, "SharedKey one"),
    "key": ({"account_key": KEY}, "SharedKey one"),
    "SAS": ({"sas_token": SAS}, "SAS"),
    "anonymous": ({"anonymous": True}, "nobody"),
    "principal": ({name.lower(): value for name, value in PRINCIPAL.items()}, BEARER),
    "token object": ({"credential": Credential()}, BEARER),
    "key object": ({"credential": AzureNamedKeyCredential("one", KEY)}, "SharedKey one"),
}


@pytest.mark.parametrize(("options", "expected"), FROM_OPTIONS.values(), ids=FROM_OPTIONS)
def test_options_overrule_the_variables(cloud, name, monkeypatch, options, expected):
    export(monkeypatch, {"CONNECTION_STRING": connection_string("two"), "ACCOUNT_NAME": "one"})
    modfs.configure(f"az://{name}", **options)
    modfs.stat(f"az://{name}/file")
    assert [(r.header("Host"), caller(r)) for r in cloud.requests] == [(ONE, expected)]


@pytest.mark.parametrize("way", ["connection string", "key", "SAS"])
def test_secret_of_one_account_never_goes_to_another(cloud, name, monkeypatch, way):
    variables, expected = FROM_VARIABLES[way]
    export(monkeypatch, variables)
    modfs.stat(f"az://{name}@one/file")
    modfs.stat(f"az://{name}@two/file")
    seen = [(request.header("Host"), caller(request)) for request in cloud.requests]
    assert seen == [(ONE, expected), (TWO, BEARER)]


def test_endpoint_variable_is_for_its_own_account(cloud, name, monkeypatch):
    export(monkeypatch, {"ACCOUNT": "one", "KEY": KEY, "SERVICE_ENDPOINT": f"https://{CHINA}"})
    for account in "", "@two":
        modfs.stat(f"az://{name}{account}/file")
    assert [request.header("Host") for request in cloud.requests] == [CHINA, TWO]


@pytest.mark.parametrize(
    ("account", "options", "cause"),
    [
        ("", {}, "no storage account is named"),
        ("", {"account_name": "one.test/"}, "account's name"),
        ("@two", {"account_name": "one"}, "for the account one, not for two"),
        ("@two", {"connection_string": connection_string("one")}, "account one, not for two"),
        ("", {"connection_string": KEY}, "malformed"),
        ("@one", {"client_id": "client"}, "needs tenant_id, client_id and client_secret"),
        ("", {"endpoint": "http://127.0.0.1:1", "account_key": KEY}, "needs the option account_n"),
        ("", {"endpoint": "http://127.0.0.1:1"}, "only supported with HTTPS"),
        ("", {"endpoint": "127.0.0.1:1"}, "must start with https://"),
        ("", {"endpoint": f"https://{ONE}?{SAS}"}, "put that in sas_token"),
        ("", {"endpoint": "https://one.dfs.core.windows.net"}, r"takes the \.blob\. host"),
        ("@one", {"sas_token": KEY}, "not a key"),
        ("", {"endpoint": f"https://me:password@{ONE}"}, "no user or password"),
        ("@one", {"account_key": KEY, "sas_token": SAS}, "only one of .*account_key and sas_token"),
        ("@one", {"credential": KEY}, "takes an object"),
        ("@one", {"credential": 5}, "Unsupported credential"),
    ],
)
def test_settings_that_cannot_work_say_why_and_show_no_secret(name, account, options, cause):
    def use():
        modfs.configure(f"az://{name}{account}", **options)
        modfs.stat(f"az://{name}{account}/file")

    with pytest.raises(InvalidArgument, match=cause) as raised:
        use()
    assert KEY not in str(raised.value)
    assert SIGNATURE not in str(raised.value)


@pytest.mark.parametrize(
    "option", ["connection_string", "account_key", "sas_token", "client_secret"]
)
def test_options_pickle_and_hide_their_secret(option):
    options = Options(**{option: f"sig={KEY}"})
    assert pickle.loads(pickle.dumps(options)) == options
    assert KEY not in repr(options)


def test_netrc_does_not_replace_the_signature(cloud, name, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login me password mine\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    modfs.configure(f"az://{name}@one", account_key=KEY)
    modfs.stat(f"az://{name}@one/file")
    assert caller(cloud.requests[0]) == "SharedKey one"


def offline():
    error = ClientAuthenticationError("Authentication failed: no route")
    error.__cause__ = ServiceRequestError("no route")
    return error


def test_token_service_that_is_briefly_away_is_waited_for(cloud, name):
    modfs.configure(
        f"az://{name}@one", credential=Credential(offline(), offline()), retry_delay=0.001
    )
    assert modfs.read_bytes(f"az://{name}@one/file") == CONTENT


def test_refused_sign_in_is_permission_denied_at_once(cloud, name):
    credential = Credential(ClientAuthenticationError("AADSTS7000215: invalid secret"))
    modfs.configure(f"az://{name}@one", credential=credential)
    with pytest.raises(PermissionDenied, match="could not sign in: AADSTS7000215"):
        modfs.exists(f"az://{name}@one/file")


def test_microsofts_own_hosts_are_not_probed(cloud, name):
    assert Capability.CONDITIONAL_WRITE in modfs.capabilities(f"az://{name}@one/file")
    assert cloud.seen("^(PUT|DELETE)") == []


def test_server_that_ignores_conditions_is_not_trusted_with_them(mock, name):
    modfs.configure(f"az://{name}", endpoint=mock.url, anonymous=True)
    conditions = Capability.EXCLUSIVE_CREATE | Capability.CONDITIONAL_WRITE
    assert not modfs.capabilities(f"az://{name}") & conditions
    assert mock.seen("modfs-probe")[-1].method == "DELETE"


@pytest.mark.parametrize(
    ("reply", "is_lasting"),
    [(adding({"x-ms-is-hns-enabled": "true"}), True), (adding({}), False), (fails(403), False)],
)
def test_hierarchical_account_declares_that_directories_last(mock, mocked, reply, is_lasting):
    mock.on("restype=account", reply)
    for _ in range(2):
        assert (Capability.LASTING_DIRECTORIES in modfs.capabilities(mocked)) == is_lasting
    assert len(mock.requests) == 1


@pytest.mark.parametrize(
    ("options", "header", "expected"),
    [
        ({"account_key": KEY}, "x-ms-copy-source", "sp=r&"),
        ({"sas_token": SAS}, "x-ms-copy-source", f"/source?{SAS}"),
        ({"credential": Credential()}, "x-ms-copy-source-authorization", BEARER),
    ],
)
def test_server_is_given_access_to_the_source_of_a_copy(cloud, name, options, header, expected):
    modfs.configure(f"az://{name}@one", **options)
    modfs.copy(f"az://{name}@one/source", f"az://{name}@two/copy")
    (request,) = cloud.seen("^PUT")
    assert expected in request.header(header)
    assert request.header("x-ms-source-if-match") == '"0x1"'


def test_copies_share_a_token(cloud, name):
    modfs.configure(root := f"az://{name}@one", credential=(credential := Credential()))
    counts = []
    for target in "abc":
        modfs.copy(f"{root}/source", f"{root}/{target}")
        counts.append(credential.tokens)
    assert counts[0] == counts[-1]


def test_copy_shows_another_server_no_credentials_of_the_source(cloud, mocked, name):
    modfs.configure(f"az://{name}@one", account_key=KEY)
    modfs.copy(f"az://{name}@one/source", f"{mocked}/copy")
    (request,) = cloud.seen("^PUT")
    assert (request.body, request.header("x-ms-copy-source")) == (CONTENT, None)


def test_untrusted_certificate_fails_at_once_with_advice(front, name, monkeypatch):
    monkeypatch.delenv("REQUESTS_CA_BUNDLE")
    modfs.configure(f"az://{name}", endpoint=front.url, sas_token=SAS)
    with pytest.raises(Unavailable, match="REQUESTS_CA_BUNDLE"):
        modfs.stat(f"az://{name}/file")
    assert front.connections == 1


def test_certificate_of_another_host_is_refused(cloud, name):
    modfs.configure(f"az://{name}@three", sas_token=SAS, **QUICK)
    with pytest.raises(Unavailable, match="mismatch") as raised:
        modfs.stat(f"az://{name}@three/file")
    assert "REQUESTS_CA_BUNDLE" not in str(raised.value)
    assert cloud.requests == []


def test_missing_bundle_is_named(name, monkeypatch, tmp_path):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "gone.pem"))
    with pytest.raises(InvalidArgument, match=r"CA bundle .*gone\.pem"):
        modfs.stat(f"az://{name}@one/file")


def test_bundle_is_parsed_once_for_all_connections(front, mock, name, monkeypatch):
    os.utime(os.environ["REQUESTS_CA_BUNDLE"])  # Or another test has had it parsed.
    loads, load = [], ssl.SSLContext.load_verify_locations
    monkeypatch.setattr(
        ssl.SSLContext, "load_verify_locations", lambda *a, **k: loads.append(load(*a, **k))
    )
    mock.on("HEAD", *[adding({"Connection": "close"})] * 3)
    modfs.configure(f"az://{name}", endpoint=front.url, anonymous=True)
    for file in "abc":
        modfs.stat(f"az://{name}/{file}")
    assert (front.connections, len(loads)) == (3, 1)


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "ALL_PROXY"])
@pytest.mark.parametrize("kind", [proxies.HttpProxy, proxies.SocksProxy])
def test_proxy_with_a_login_carries_reads_and_writes(
    front, mock, name, monkeypatch, kind, variable
):
    with kind(front.url, login="me:password") as proxy:
        monkeypatch.setenv(variable, proxy.url.replace("//", "//me:password@"))
        modfs.write_bytes(uri := f"az://{name}@one/file", b"data")
        assert modfs.read_bytes(uri) == CONTENT
    assert set(proxy.targets) == {f"{ONE}:443"}
    assert mock.seen("PUT")[0].body == b"data"


@pytest.mark.parametrize(("exempt", "is_direct"), [("127.0.0.0/8", True), ("10.0.0.0/8", False)])
def test_no_proxy_takes_ranges(mock, name, monkeypatch, exempt, is_direct):
    with proxies.HttpProxy(mock.url) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", exempt)
        modfs.configure(f"az://{name}", endpoint=mock.url, anonymous=True)
        assert modfs.read_bytes(f"az://{name}/file") == CONTENT
    assert (proxy.targets == []) == is_direct


def test_proxy_that_is_briefly_away_is_waited_for(front, name, monkeypatch):
    with proxies.HttpProxy(front.url) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        proxy.refusals += [502, 503]
        assert modfs.read_bytes(f"az://{name}@one/file") == CONTENT
    assert len(proxy.targets) == 3


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [(proxies.HttpProxy, "https"), (proxies.HttpProxy, "http"), (proxies.SocksProxy, "https")],
)
def test_proxy_that_refuses_the_login_is_permission_denied(mock, name, monkeypatch, kind, scheme):
    with kind(mock.url, login="me:right") as proxy:
        monkeypatch.setenv("ALL_PROXY", proxy.url.replace("//", "//me:mistaken@"))
        modfs.configure(f"az://{name}", endpoint=f"{scheme}://{ONE}", anonymous=True, **QUICK)
        with pytest.raises(
            PermissionDenied, match=r"Proxy Authentication|SOCKS5 authentication"
        ) as raised:
            modfs.stat(f"az://{name}/file")
    assert "mistaken" not in str(raised.value)
    assert len(proxy.targets) == (kind is proxies.HttpProxy)  # SOCKS names the target later.


def test_proxy_of_an_unknown_kind_fails_at_once(name, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "gopher://me:mistaken@127.0.0.1:1")
    modfs.configure(f"az://{name}@one", **QUICK)
    with pytest.raises(InvalidArgument, match="gopher") as raised:
        modfs.stat(f"az://{name}@one/file")
    assert "mistaken" not in str(raised.value)
