"""Which web pages may call the endpoint. Pure.

Any page that the user opens can send to a port that needs no key. A page of another site shows in `Origin`. One that
has pointed its own name at this machine (DNS rebinding) is the same site to the browser, and shows in `Host`.
"""

import re
from collections.abc import Mapping
from ipaddress import ip_address
from urllib.parse import urlsplit

# No public DNS has these, so no site can point one anywhere. Containers reach their host at host.docker.internal.
_PRIVATE_DOMAINS = (".localhost", ".internal")
_CORS_VARIABLE = "CAIRN_CORS_ORIGINS"
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?/?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def cors_origins(environment: Mapping[str, str]) -> list[str]:
    """The listed origins, spelled as a browser sends them. Raises ValueError."""
    origins = []
    for given in environment.get(_CORS_VARIABLE, "").replace(",", " ").split():
        if not (match := _ORIGIN.fullmatch(given.lower())):
            advice = "Write it as https://app.example.com, with no path or wildcard."
            raise ValueError(f"{_CORS_VARIABLE} has {given!r}, which is not an origin. {advice}")
        scheme, host, port = match.groups("")
        origins.append(f"{scheme}://{host}{'' if port == _DEFAULT_PORTS.get(scheme) else port}")
    return origins


def foreign_header(headers: Mapping[str, str], *, on_loopback: bool) -> str | None:
    """Beyond loopback an endpoint goes by names that the router is not told, so only `Origin` can be judged there."""
    host, origin = headers.get("host", ""), headers.get("origin", "")
    if on_loopback and host and not _cannot_be_rebound(_hostname(f"//{host}")):
        return "Host"
    if origin and _is_foreign_page(origin.lower(), host.lower()):
        return "Origin"
    return None


def _cannot_be_rebound(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return f".{name}".endswith(_PRIVATE_DOMAINS)
    return True


def _is_foreign_page(origin: str, host: str) -> bool:
    scheme, separator, authority = origin.partition("://")
    if separator and scheme not in ("http", "https"):
        return False  # An editor, an application or an extension, which the user installed. A sandboxed page is `null`.
    return not separator or (authority != host and not _is_loopback(_hostname(origin)))


def _is_loopback(name: str) -> bool:
    try:
        return ip_address(name).is_loopback
    except ValueError:
        return f".{name}".endswith(".localhost")


def _hostname(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return ""
