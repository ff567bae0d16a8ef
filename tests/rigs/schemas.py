"""Comparing two versions of a JSON schema."""


def narrowed(old, new, path=""):
    """Yields each way in which a JSON schema refuses, or means something else by, what the old one took."""
    if isinstance(new.get("default"), dict):
        added = new.get("properties", {}).keys() - old.get("properties", {}).keys()
        new = new | {"default": {name: value for name, value in new["default"].items() if name not in added}}
    if new.get("pattern", "").startswith(f"{old.get('pattern')}|"):  # One more alternative refuses nothing.
        new = new | {"pattern": old["pattern"]}
    for word in ("type", "default", "pattern"):
        if old.get(word) != new.get(word) and (word in new or word == "default"):
            yield f"{path}: the {word} was {old.get(word)!r}, and is {new.get(word)!r}"
    for word in new.keys() & {"minimum", "minLength", "minItems", "maximum", "maxLength", "maxItems"}:
        if word not in old or (new[word] > old[word] if word.startswith("min") else new[word] < old[word]):
            yield f"{path}: the {word} is now {new[word]}"
    if "enum" in new and not ("enum" in old and all(value in new["enum"] for value in old["enum"])):
        yield f"{path}: it takes only {new['enum']}"
    yield from (
        f"{path}.{name}: it is now required" for name in {*new.get("required", ())} - {*old.get("required", ())}
    )
    for name, field in old.get("properties", {}).items():
        if name in new.get("properties", {}):
            yield from narrowed(field, new["properties"][name], f"{path}.{name}")
        else:
            yield f"{path}.{name}: it is gone"
    for word in ("items", "additionalProperties"):
        if isinstance(old.get(word), dict):
            yield from narrowed(old[word], new.get(word) or {}, f"{path}[]")
