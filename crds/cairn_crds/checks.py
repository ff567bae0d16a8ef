"""Checks that run twice: in Python, for a file, and as CEL rules, in the API server."""

import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from pydantic import GetCoreSchemaHandler, GetJsonSchemaHandler, ValidationInfo
from pydantic_core import CoreSchema, PydanticCustomError, core_schema

CHECK_ERROR = "check"
STORED = {"stored": True}
"""The context in which to validate a resource that the API server already has."""

_SHORT = reprlib.Repr()
_SHORT.maxstring = 200


@dataclass(frozen=True, kw_only=True)
class Check:
    """Put it in a value's `Annotated`, or in a section's `checks`. `cel` and `holds` must agree."""

    field: str = ""
    """In a section, the path of the field to blame."""
    message: str
    """The message follows the field's name or the value, and says what to write instead."""
    cel: str
    holds: Callable[[Any], object]
    exempts_stored: bool = False
    """For a check that an earlier release lacked: what is already stored passes."""
    reads: tuple[str, ...] = ()
    """With that, in a section, the fields whose change ends the exemption."""

    def enforce(self, value: Any) -> Any:
        if not self.holds(value):
            problem = self.message if self.field else f"{_SHORT.repr(value)} {self.message}"
            raise PydanticCustomError(CHECK_ERROR, "{problem}", {"field": self.field, "problem": problem})
        return value

    @property
    def rule(self) -> dict[str, object]:
        rule = {"rule": self.cel, "message": self.message, **({"fieldPath": f".{self.field}"} if self.field else {})}
        if not self.exempts_stored:
            return dict(rule)
        stored = " && ".join(map(_cel_unchanged, self.reads)) or "oldSelf.value() == self"
        return rule | {"rule": f"(oldSelf.hasValue() && {stored}) || {self.cel}", "optionalOldSelf": True}

    def validate(self, value: Any, info: ValidationInfo) -> Any:
        return value if self.exempts_stored and info.context == STORED else self.enforce(value)

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.with_info_after_validator_function(self.validate, handler(source))

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        described = handler(schema)
        described.setdefault("x-kubernetes-validations", []).append(self.rule)
        return described


def _cel_unchanged(path: str) -> str:
    """The API server knows no bound on `oldSelf`'s size, so it takes no rule that does more than compare its fields."""
    steps = list(accumulate(path.split("."), "{}.{}".format))
    now, before = (" && ".join(f"has({root}.{step})" for step in steps) for root in ("self", "oldSelf.value()"))
    return f"({now} ? {before} && self.{path} == oldSelf.value().{path} : !({before}))"


def matches(pattern: str, message: str) -> Check:
    return Check(message=message, cel=f"self.{cel_match(pattern)}", holds=lambda text: match(pattern, text))


def refuses(pattern: str, message: str) -> Check:
    return Check(message=message, cel=f"!self.{cel_match(pattern)}", holds=lambda text: not match(pattern, text))


def match(pattern: str, text: str) -> bool:
    return bool(re.fullmatch(pattern, text, re.ASCII | re.DOTALL))


def cel_match(pattern: str) -> str:
    return f"matches(r'(?s)^(?:{pattern})$')"
