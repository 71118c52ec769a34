"""From a URI's authority, the options and the standard variables to the SDK's client."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from typing import Any

import requests
from azure import identity
from azure.core.credentials import AzureNamedKeyCredential, AzureSasCredential
from azure.storage.blob import ContainerClient

from modfs.errors import InvalidArgument
from modfs.object_store import network
from modfs_azure.options import Options

_ACCOUNT = r"[a-z0-9-]+"
# A URI can name no other host, since that host would be sent the user's token.
_CLOUDS = r"core\.(?:windows\.net|chinacloudapi\.cn|usgovcloudapi\.net)|fabric\.microsoft\.com"
_AUTHORITY = re.compile(
    rf"(\$?[A-Za-z0-9_-]+)(?:@({_ACCOUNT})(?:\.(?:blob|dfs)\.({_CLOUDS}))?)?", re.ASCII
)
_MICROSOFTS_HOST = re.compile(rf"[a-z0-9.-]+\.blob\.(?:{_CLOUDS})")
_LARGEST_REQUEST = 1 << 40  # So that the SDK never splits one of ours.


def connect(authority: str, options: Options) -> ContainerClient:
    """Return a client that makes one attempt at each call. This sends nothing yet."""
    if not (named := _AUTHORITY.fullmatch(authority)):
        raise InvalidArgument(
            "write az://container/name or abfs://container@account.dfs.core.windows.net/name; "
            "for a host that is not Microsoft's, set the option endpoint"
        )
    container, account, cloud = named.groups()
    if account and options.account_name not in (None, account):
        raise _wrong_account(options.account_name, account)
    options = replace(options, account_name=account or options.account_name)
    try:
        client = _client(container, cloud or "core.windows.net", _with_variables(options))
    except InvalidArgument:
        raise
    except (ValueError, TypeError) as error:
        raise InvalidArgument(f"the Azure SDK refused the settings: {error}") from None
    if options.account_name and client.account_name not in (None, "", options.account_name):
        raise _wrong_account(client.account_name, options.account_name)
    return client


def is_microsofts(client: ContainerClient) -> bool:
    """Whether a client talks to the service itself, and not to a stand-in or through a gateway."""
    return _MICROSOFTS_HOST.fullmatch(client.primary_hostname) is not None


def _with_variables(options: Options) -> Options:
    """Fill in what the options leave open. One account's secret never goes to another."""

    def variable(*names: str) -> str | None:
        return next(filter(None, (os.environ.get(f"AZURE_STORAGE_{n}") for n in names)), None)

    if options.connection_string:
        return options
    asked, account = options.account_name, variable("ACCOUNT_NAME", "ACCOUNT")
    options = replace(options, account_name=asked or account)
    text = None if options.ways_in or options.endpoint else variable("CONNECTION_STRING")
    if text and asked in (None, _account_in(text)):
        return replace(options, connection_string=text)
    is_their_account = account in (None, options.account_name)
    if is_their_account and not options.endpoint:
        options = replace(options, endpoint=variable("SERVICE_ENDPOINT"))
    if options.ways_in:
        return options
    if is_their_account:
        if key := variable("ACCOUNT_KEY", "KEY"):
            return replace(options, account_key=key)
        if token := variable("SAS_TOKEN"):
            return replace(options, sas_token=token)
    return replace(
        options,
        tenant_id=options.tenant_id or variable("TENANT_ID"),
        client_id=options.client_id or variable("CLIENT_ID"),
        client_secret=(secret := variable("CLIENT_SECRET")),
        anonymous=not secret and (variable("ANON") or "0").lower() not in ("0", "f", "false"),
    )


def _account_in(connection_string: str) -> str | None:
    return ContainerClient.from_connection_string(connection_string, "any").account_name


def _client(container: str, cloud: str, options: Options) -> ContainerClient:
    session = requests.Session()
    settings: dict[str, Any] = {
        "session": session,
        "retry_total": 0,
        "permit_redirects": False,
        "connection_timeout": options.timeout,
        "read_timeout": options.timeout,
        "max_single_get_size": _LARGEST_REQUEST,
        "max_single_put_size": _LARGEST_REQUEST,
    }
    if options.connection_string:
        client = ContainerClient.from_connection_string(
            options.connection_string, container, **settings
        )
    elif options.endpoint or options.account_name:
        if options.account_name and not re.fullmatch(_ACCOUNT, options.account_name):
            raise InvalidArgument("an account's name has only lower-case letters and digits")
        url = options.endpoint or f"https://{options.account_name}.blob.{cloud}"
        client = ContainerClient(url, container, _credential(options), **settings)
    else:
        raise InvalidArgument(
            "no storage account is named: write az://container@account/name, or set the option "
            "account_name, AZURE_STORAGE_ACCOUNT_NAME or AZURE_STORAGE_CONNECTION_STRING"
        )
    # Read once: it costs a fifth of a small request, and ~/.netrc would replace the signature.
    found = session.merge_environment_settings(client.url, {}, None, None, None)
    session.proxies, session.trust_env = dict(found["proxies"]), False
    session.mount(f"{client.scheme}://", _Adapter(client.scheme, options.concurrency))
    return client


class _Adapter(requests.adapters.HTTPAdapter):
    """Parses the CA bundle once, where `requests` would for each connection."""

    def __init__(self, scheme: str, concurrency: int) -> None:
        # Each transfer may split into ranges, and idle slots cost nothing.
        super().__init__(pool_maxsize=max(concurrency * 8, 64))
        self._tls: Any = {"ssl_context": network.tls_context()} if scheme == "https" else {}

    def build_connection_pool_key_attributes(self, *arguments: Any) -> Any:
        return super().build_connection_pool_key_attributes(*arguments)[0], self._tls

    def cert_verify(self, *arguments: Any) -> None:
        """Leave that to the context."""


def _credential(options: Options) -> Any:
    if options.anonymous or options.credential is not None:
        return options.credential
    if options.sas_token:
        return AzureSasCredential(options.sas_token)
    if options.account_key:
        if not options.account_name:
            raise InvalidArgument("an account's key needs the option account_name too")
        return AzureNamedKeyCredential(options.account_name, options.account_key)
    principal = options.tenant_id, options.client_id, options.client_secret
    if not any(principal):
        return identity.DefaultAzureCredential()
    if not all(principal):
        raise InvalidArgument("a service principal needs tenant_id, client_id and client_secret")
    return identity.ClientSecretCredential(*map(str, principal))


def _wrong_account(configured: str | None, named: str) -> InvalidArgument:
    return InvalidArgument(f"the options are for the account {configured}, not for {named}")
