import pytest

BUCKET = "/storage/v1/b/special"


@pytest.mark.parametrize(
    ("role", "statuses"),
    [
        ("viewer", [200, 403, 403, 200, 403, 403]),
        ("objects", [200, 200, 200, 403, 403, 403]),
        ("user", [200, 200, 200, 200, 200, 403]),
        ("admin", [200] * 6),
    ],
)
def test_role_allows_its_calls_until_the_token_expires(server, http, put, role, statuses):
    def answers():
        return [http(*call, headers=headers, json={"name": "f"}).status_code for call in calls]

    put("a")
    server.create_bucket("special", private=True, hierarchical=True)
    headers = {"Authorization": f"Bearer {server.add_account('robot', role)}"}
    calls = [
        ("GET", f"{BUCKET}/o"),
        ("PUT", "/special/a"),
        ("POST", "/storage/v1/b/data/o/a/copyTo/b/special/o/b"),
        ("GET", f"{BUCKET}/folders"),
        ("POST", f"{BUCKET}/folders"),
        ("GET", BUCKET),
    ]
    assert answers() == statuses
    server.expire_tokens()
    assert answers() == [401] * 6


def test_folders_outlive_their_objects_and_are_listed_on_request(server, http):
    server.create_bucket("special", hierarchical=True)
    http("PUT", "/special/d/e/a")
    assert http("DELETE", f"{BUCKET}/folders/d%2Fe%2F").status_code == 409
    http("DELETE", "/special/d/e/a")
    listing = f"{BUCKET}/o?delimiter=/"
    assert "prefixes" not in http("GET", listing).json()
    assert http("GET", f"{listing}&includeFoldersAsPrefixes=true").json()["prefixes"] == ["d/"]
    deletes = [http("DELETE", f"{BUCKET}/folders/{name}") for name in ("d", "d%2Fe", "d", "d")]
    assert [reply.status_code for reply in deletes] == [409, 204, 204, 404]
