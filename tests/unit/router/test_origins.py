import pytest

from cairn_router.api.origins import cors_origins, foreign_header


@pytest.mark.parametrize(
    ("host", "origin", "on_loopback", "beyond"),
    [
        ("127.0.0.1:8000", "", None, None),
        ("[::1]:8000", "http://[::1]:8000", None, None),
        ("LOCALHOST.:8000", "http://localhost:5173", None, None),
        ("host.docker.internal:8000", "", None, None),
        ("localhost:8000", "vscode-webview://abc", None, None),
        ("llm.example", "", "Host", None),
        ("llm.example:8000", "http://llm.example:8000", "Host", None),
        ("localhost.site.example", "", "Host", None),
        ("127.0.0.1.site.example", "", "Host", None),
        ("notlocalhost", "", "Host", None),
        ("[", "", "Host", None),
        ("localhost:8000", "https://site.example", "Origin", "Origin"),
        ("localhost:8000", "http://localhost.site.example", "Origin", "Origin"),
        ("localhost:8000", "http://192.0.2.1", "Origin", "Origin"),
        ("localhost:8000", "null", "Origin", "Origin"),
        ("localhost:8000", "http://[", "Origin", "Origin"),
    ],
)
def test_which_header_shows_a_foreign_page(host, origin, on_loopback, beyond):
    headers = {"host": host, "origin": origin}
    assert [foreign_header(headers, on_loopback=place) for place in (True, False)] == [on_loopback, beyond]


def test_listed_origins_are_spelled_as_a_browser_sends_them():
    listed = "https://App.example:443/, http://app.example:443,http://[::1]:80 tauri://localhost"
    wanted = ["https://app.example", "http://app.example:443", "http://[::1]", "tauri://localhost"]
    assert (cors_origins({"CAIRN_CORS_ORIGINS": listed}), cors_origins({})) == (wanted, [])


@pytest.mark.parametrize("given", ["*", "null", "app.example", "https://*.example", "https://app.example/chat"])
def test_what_is_no_origin_is_refused_by_name(given):
    with pytest.raises(ValueError, match="is not an origin") as refusal:
        cors_origins({"CAIRN_CORS_ORIGINS": f"https://app.example,{given}"})
    assert repr(given) in str(refusal.value)
