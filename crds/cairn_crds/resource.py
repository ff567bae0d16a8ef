"""What all of Cairn's resources share."""

import difflib
import re
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic.alias_generators import to_camel


class Section(BaseModel):
    """A mapping in a manifest. It is as strict as the API server, so that one file works with both."""

    model_config = ConfigDict(alias_generator=to_camel, strict=True, frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = [to_camel(name) for name in cls.model_fields]
        for name in given:
            if name not in known:
                close = difflib.get_close_matches(str(name), known, n=1)
                advice = f"did you mean {close[0]}?" if close else f"the fields here are {', '.join(known)}"
                raise ValueError(f"unknown field {name!r}; {advice}")
        # Kubernetes takes a null for a field that was left out.
        return {name: value for name, value in given.items() if value is not None}


class Metadata(Section):
    name: str
    namespace: str = "default"
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)

    @field_validator("name", "namespace")
    @classmethod
    def _dns_label(cls, name: str) -> str:
        if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name):
            raise ValueError(f"{name!r} must be at most 63 lower-case letters, digits and inner hyphens")
        return name
