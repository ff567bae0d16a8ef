"""The checks that span the sections of a ModelDeployment's spec. They refuse what no engine could start."""

import re
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from pydantic.alias_generators import to_snake

from cairn_crds.checks import Check, cel_match, match
from cairn_crds.flags import (
    BLOCK_SIZE,
    KV_LAYOUT,
    LLAMACPP_ARGUMENTS,
    MEMORY_SHARE,
    NIXL_LAYOUT,
    TURNED_OFF,
    block_size,
    cel_joined,
    joined,
)
from cairn_crds.pools import cel_has_one_stage, cel_rank_gpus

_POOLS = ("prefill", "decode")
_SECTIONS_WITH_ARGS = ("engine", *_POOLS)
_SPLIT = ("gpus", "nodes", "parallelism.tensor", "parallelism.pipeline", "parallelism.data")
_PART_OF_A_GPU = r".*/mig-.*|.*\.shared"
_CALLERS_TEMPLATE = "--trust-req"  # The shortest that SGLang takes.


def _by_engine(field: str, message: str, cel: str, holds: Callable[..., object], *, llamacpp: bool = True) -> Check:
    """A check of one field, where it is given, for llamacpp or else for every other engine. `cel` names it as {}."""
    section = field.partition(".")[0]

    def check(spec: Any) -> object:
        value = getattr(spec, section) and attrgetter(to_snake(field))(spec)
        return (spec.engine.type == "llamacpp") != llamacpp or value is None or holds(value)

    exempt = f"self.engine.type {'!=' if llamacpp else '=='} 'llamacpp' || !has(self.{section}) || !has(self.{field})"
    return Check(field=field, message=message, cel=f"{exempt} || {cel.replace('{}', f'self.{field}')}", holds=check)


def _refused(field: str, *, llamacpp: bool) -> Check:
    message = f"is {'not' if llamacpp else 'only'} for the llamacpp engine; remove it"
    return _by_engine(field, message, "false", lambda _: False, llamacpp=llamacpp)


def _llamacpp_flags(field: str) -> Check:
    return _by_engine(
        field,
        "for llamacpp, write only --parallel, --threads and --gpu-layers, each followed by a number (the first two "
        "of 1 or more); Cairn sets the rest",
        rf"size({{}}) == 0 || ({{}}.join('\n') + '\n').{cel_match(LLAMACPP_ARGUMENTS)}",
        lambda args: match(LLAMACPP_ARGUMENTS, "".join(f"{arg}\n" for arg in args)),
    )


def _llamacpp_one_node(field: str) -> Check:
    return _by_engine(field, "must be 1 for llamacpp; use vllm or sglang across nodes", "{} == 1", lambda n: n == 1)


def _sglang_template(section: str) -> Check:
    return Check(
        field=f"{section}.args",
        message="has --trust-request-chat-template, with which sglang runs any template that it is sent; remove it",
        cel=f"self.engine.type != 'sglang' || !has(self.{section}) || !has(self.{section}.args) || "
        f"!self.{section}.args.exists(flag, flag.startsWith('{_CALLERS_TEMPLATE}'))",
        holds=lambda spec: (
            spec.engine.type != "sglang"
            or not any(flag.startswith(_CALLERS_TEMPLATE) for flag in getattr(getattr(spec, section), "args", ()))
        ),
    )


def _turns_nothing_off(section: str) -> Check:
    return Check(
        field=f"{section}.args",
        message="has the --disable form of a flag that Cairn sets; remove it",
        cel=f"!has(self.{section}) || !{cel_joined(section)}.matches(r'{TURNED_OFF}')",
        holds=lambda spec: not re.search(TURNED_OFF, joined(getattr(getattr(spec, section), "args", ()))),
        exempts_stored=True,
        reads=(f"{section}.args",),
    )


def _one_stage(pool: str) -> Check:
    return Check(
        field=f"{pool}.parallelism",
        message="has pipeline stages, which cannot load transferred KV cache; set parallelism.pipeline to 1, or remove "
        "spec.prefill",
        cel=f"!has(self.prefill) || self.engine.type == 'llamacpp' || {cel_has_one_stage(f'self.{pool}')}",
        holds=lambda spec: not spec.prefill or spec.engine.type == "llamacpp" or spec.pool(pool).pipeline == 1,
        exempts_stored=True,
        reads=("prefill.nodes", *(f"{pool}.{name}" for name in _SPLIT)),
    )


def _whole_gpus(pool: str) -> Check:
    return Check(
        field=f"{pool}.gpus",
        message="is above 1, but a worker can use only one MIG instance or shared card; set it to 1",
        cel=f"!has(self.accelerator.resource) || !has(self.{pool}) || !has(self.{pool}.gpus) || self.{pool}.gpus < 2"
        f" || !self.accelerator.resource.{cel_match(_PART_OF_A_GPU)}",
        holds=lambda spec: (
            (spec.pool(pool).gpus or 0) < 2 or not match(_PART_OF_A_GPU, spec.accelerator.resource or "")
        ),
    )


def _share_of_a_card(pool: str) -> Check:
    def holds(spec: Any) -> object:
        if spec.engine.type == "llamacpp" or not (spec.accelerator.resource or "").endswith(".shared"):
            return True
        return not getattr(spec, pool) or re.search(MEMORY_SHARE, joined([*spec.engine.args, *spec.pool(pool).args]))

    return Check(
        field="accelerator.resource",
        message=f"is a shared card, of which a {pool} worker would take all the memory; add vllm's "
        "--gpu-memory-utilization or sglang's --mem-fraction-static to engine.args",
        cel="!has(self.accelerator.resource) || !self.accelerator.resource.endsWith('.shared') || "
        f"self.engine.type == 'llamacpp' || !has(self.{pool}) || "
        f"({cel_joined('engine')} + '=' + {cel_joined(pool)}).matches(r'{MEMORY_SHARE}')",
        holds=holds,
    )


def _same_in_both_pools(flags: str, what: str, engine: str = "") -> Check:
    other_engine = f"self.engine.type != '{engine}' || " if engine else ""
    same = " == ".join(f"{cel_joined(pool)}.findAll(r'{flags}')" for pool in _POOLS)
    return Check(
        field="prefill.args",
        message=f"differs from decode.args in {what}, so KV cache could not move between the pools; put those flags in "
        "engine.args",
        cel=f"!has(self.prefill) || {other_engine}{same}",
        holds=lambda spec: (
            not spec.prefill
            or engine not in ("", spec.engine.type)
            or re.findall(flags, joined(spec.prefill.args)) == re.findall(flags, joined(spec.decode.args))
        ),
        exempts_stored=True,
        reads=("prefill.nodes", "prefill.args", "decode.args"),
    )


_UNIT_DIVIDES_BLOCK = Check(
    field="engine.prefixMatchUnit",
    message="does not divide --block-size; remove that flag, and Cairn picks a block that it divides",
    cel=f"!has(self.engine.prefixMatchUnit) || [({cel_joined('decode')} + '=' + {cel_joined('engine')})"
    f".find(r'{BLOCK_SIZE}')].all(flag, flag == '' || int(flag.substring(13)) % self.engine.prefixMatchUnit == 0)",
    holds=lambda spec: not (block_size(spec.decode.args, spec.engine.args) or 0) % (spec.engine.prefix_match_unit or 1),
    exempts_stored=True,
    reads=("engine.prefixMatchUnit", "engine.args", "decode.args"),
)


def _ranks_divide(spec: Any) -> bool:
    small, large = sorted(pool.processes // pool.data for pool in map(spec.pool, _POOLS))
    return bool(small == 0 or large % small == 0)


_RANKS_DIVIDE = Check(
    field="prefill.gpus",
    message="gives a tensor size that neither divides decode's nor is a multiple of it, so KV cache could not move "
    "between the pools",
    cel="!has(self.prefill) || self.engine.type != 'vllm' || "
    f"[[{', '.join(cel_rank_gpus(f'self.{p}') for p in _POOLS)}]]"
    ".all(n, n[0] == 0 || n[1] == 0 || n[0] % n[1] == 0 || n[1] % n[0] == 0)",
    holds=lambda spec: not spec.prefill or spec.engine.type != "vllm" or _ranks_divide(spec),
    exempts_stored=True,
    reads=tuple(f"{pool}.{name}" for pool in _POOLS for name in _SPLIT),
)


def _only_to_generate(field: str, cel: str, is_set: Callable[[Any], object]) -> Check:
    return Check(
        field=field,
        message="is only for model.task generate; remove it",
        cel=f"self.model.task == 'generate' || !({cel})",
        holds=lambda spec: spec.model.generates or not is_set(spec),
    )


def _cel_has_one_rank(pool: str) -> str:
    split = f"self.{pool}.parallelism"
    return f"(!has(self.{pool}) || !has({split}) || !has({split}.data) || {split}.data == 1)"


_TAKES_ADAPTERS = Check(
    field="model.adapters",
    message="needs engine.type vllm, with no parallelism.data: only that loads an adapter while it runs",
    cel=f"!has(self.model.adapters) || (self.engine.type == 'vllm' && {' && '.join(map(_cel_has_one_rank, _POOLS))})",
    holds=lambda spec: (
        spec.model.adapters is None or (spec.engine.type == "vllm" and all(spec.pool(p).data == 1 for p in _POOLS))
    ),
)

SPEC_CHECKS = (
    *(_refused(field, llamacpp=False) for field in ("model.file", "model.projector")),
    *(_llamacpp_flags(f"{section}.args") for section in _SECTIONS_WITH_ARGS),
    *(_llamacpp_one_node(f"{pool}.nodes") for pool in _POOLS),
    *(_refused(f"{pool}.parallelism", llamacpp=True) for pool in _POOLS),
    *map(_sglang_template, _SECTIONS_WITH_ARGS),
    *map(_turns_nothing_off, _SECTIONS_WITH_ARGS),
    *map(_one_stage, _POOLS),
    *map(_whole_gpus, _POOLS),
    *map(_share_of_a_card, _POOLS),
    _same_in_both_pools(KV_LAYOUT, "KV type, block size, speculative settings or transfer back end"),
    _same_in_both_pools(NIXL_LAYOUT, "attention back end, hybrid cache or speculative settings", "vllm"),
    _UNIT_DIVIDES_BLOCK,
    _RANKS_DIVIDE,
    _TAKES_ADAPTERS,
    Check(
        field="model.task",
        message="is not for sglang, which ignores how a model pools its tokens; use vllm or llamacpp",
        cel="self.model.task == 'generate' || self.engine.type != 'sglang'",
        holds=lambda spec: spec.model.generates or spec.engine.type != "sglang",
    ),
    Check(
        field="rollout.canary",
        message="is not for an embedding model, since two revisions' vectors may not be comparable; remove it",
        cel="self.model.task != 'embed' || !has(self.rollout.canary)",
        holds=lambda spec: spec.model.task != "embed" or spec.rollout.canary is None,
    ),
    _only_to_generate("prefill", "has(self.prefill)", attrgetter("prefill")),
    _only_to_generate("model.adapters", "has(self.model.adapters)", lambda spec: spec.model.adapters is not None),
    _only_to_generate("rollout.check", "self.rollout.check.enabled", attrgetter("rollout.check.enabled")),
    _only_to_generate(
        "checkpoints.capacityPerWorker",
        "has(self.checkpoints.capacityPerWorker)",
        attrgetter("checkpoints.capacity_per_worker"),
    ),
)
