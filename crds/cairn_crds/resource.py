"""What all of Cairn's resources share."""

import difflib
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, model_validator
from pydantic.alias_generators import to_camel

from cairn_crds.checks import Check, matches

GROUP = "serving.cairn.dev"
VERSION = "v1alpha1"
MAX_DEPTH = 32

DNS_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
DNS_NAME = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*"
LABEL_ADVICE = "must be at most 63 lower-case letters, digits and inner hyphens"

Label = Annotated[str, Field(max_length=253), matches(DNS_LABEL, LABEL_ADVICE)]
ObjectName = Annotated[
    str,
    Field(max_length=253),
    matches(DNS_NAME, "is not an object's name; write lower-case letters, digits, hyphens and dots"),
]


def _add_rules(schema: dict[str, Any], section: type[Any]) -> None:
    if section.checks:
        schema["x-kubernetes-validations"] = [check.rule for check in section.checks]


class Section(BaseModel):
    """A mapping in a manifest. It is as strict as the API server, so that one file works with both."""

    model_config = ConfigDict(
        alias_generator=to_camel, strict=True, frozen=True, extra="forbid", json_schema_extra=_add_rules
    )
    checks: ClassVar[tuple[Check, ...]] = ()
    ignored_fields: ClassVar[tuple[str, ...]] = ()
    """What the API server adds, so that the output of `kubectl get -o yaml` is a manifest too."""

    @classmethod
    def default(cls) -> Self:
        return cls.model_validate({})

    def as_written(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True, exclude_defaults=True)

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = [to_camel(name) for name in cls.model_fields]
        for name in given:
            if name not in (*known, *cls.ignored_fields) and cls.model_config["extra"] == "forbid":
                close = difflib.get_close_matches(str(name), known, n=1)
                advice = f"did you mean {close[0]}?" if close else f"the fields here are {', '.join(known)}"
                raise ValueError(f"unknown field {name!r}; {advice}")
        # Kubernetes takes a null for a field that was left out.
        return {name: value for name, value in given.items() if value is not None and name not in cls.ignored_fields}

    @model_validator(mode="after")
    def _checks_hold(self, info: ValidationInfo) -> Self:
        for check in self.checks:
            check.validate(self, info)
        return self


class OpenSection(Section):
    """A mapping of Kubernetes' own. Cairn checks the fields that it reads, and passes on the rest."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _is_shallow(cls, given: Any) -> Any:
        """No CEL rule can see these fields, and the API server takes 10,000 levels."""
        level = [given]
        for _ in range(MAX_DEPTH):
            collections = (one for one in level if isinstance(one, dict | list))
            level = [part for one in collections for part in (one.values() if isinstance(one, dict) else one)]
        if any(isinstance(one, dict | list) for one in level):
            raise ValueError(f"is nested more than {MAX_DEPTH} levels deep; flatten it")
        return given


class Metadata(Section):
    name: Label
    namespace: Label | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)

    ignored_fields = (
        "uid",
        "generation",
        "resourceVersion",
        "creationTimestamp",
        "managedFields",
        "finalizers",
        "ownerReferences",
    )


class SecretKeyRef(Section):
    name: ObjectName = Field(description="The Secret's name, in this namespace.")
    key: Annotated[
        str, Field(max_length=253), matches(r"[-.\w]+", "is not a Secret's key; write letters, digits and -._")
    ] = Field(description="The key within the Secret.")
