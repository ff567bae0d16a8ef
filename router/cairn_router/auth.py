"""Who may use the endpoint."""

import hmac
from collections.abc import Mapping
from dataclasses import dataclass

from cairn_router.errors import ApiError

ADMIN_KEY_VARIABLE = "CAIRN_ADMIN_KEY"
_ONLY_TEAM = "default"


@dataclass(frozen=True)
class Gate:
    admin_key: str | None
    """None lets everyone in."""

    def admit(self, headers: Mapping[str, str]) -> str:
        """Returns the caller's team."""
        if self.admin_key is None:
            return _ONLY_TEAM
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not key.strip():
            raise ApiError(401, "This endpoint needs a key: send `Authorization: Bearer KEY`.", "invalid_api_key")
        if not hmac.compare_digest(key.strip().encode(), self.admin_key.encode()):
            raise ApiError(401, "The API key is not valid.", "invalid_api_key")
        return _ONLY_TEAM
