"""Specs of ModelDeployments: good, bad, and on either side of each rule."""

from hypothesis import strategies as st

HUB = {"source": "hf://org/repo"}
LLAMACPP, SGLANG = {"type": "llamacpp"}, {"type": "sglang"}

EVERY_FIELD = {
    "model": {
        "source": "hf://org/repo",
        "revision": "v2",
        "servedName": "Flash 2",
        "aliases": ["default"],
        "contextLength": 393216,
        "tokenSecretRef": {"name": "hub", "key": "token"},
        "cache": {"claimName": "weights"},
        "trustRemoteCode": True,
        "chatTemplateKwargs": {"thinking": True, "persona": {"name": "Flash"}},
    },
    "engine": {
        "image": "example.com/vllm:1",
        "args": ["--block-size", "256"],
        "env": [
            {"name": "VLLM_NO_USAGE_STATS", "value": "0"},
            {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "other"}}},
            {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        ],
        "toolCallParser": "tools_v4",
        "reasoningParser": "thoughts_v4",
        "prefixMatchUnit": 32,
        "transfer": {"backends": ["LIBFABRIC"]},
    },
    "accelerator": {"family": "blackwell", "computeCapability": "12.0"},
    "prefill": {
        "replicas": 2,
        "gpus": 4,
        "nodes": 2,
        "minTokens": 512,
        "parallelism": {"tensor": 2, "data": 4},
        "args": ["--max-num-seqs=8"],
        "podTemplate": {"metadata": {"labels": {"pool": "prefill"}}},
    },
    "decode": {"replicas": 3, "gpus": 2, "parallelism": {"expert": True}},
    "podTemplate": {
        "metadata": {"labels": {"pool": "any"}, "annotations": {"note": "mine"}},
        "spec": {
            "imagePullSecrets": [{"name": "registry"}],
            "tolerations": [{"key": "spot", "operator": "Exists"}],
            "containers": [{"name": "worker", "resources": {"limits": {"cpu": 8, "memory": "200Gi"}}}],
        },
    },
    "reasoning": {"history": "preserve", "restore": False, "maxHistoryTokens": 8000},
    "checkpoints": {"prefillAhead": False, "ttl": "30m"},
    "rollout": {"maxSurge": 2, "maxUnavailable": 1, "drainTimeout": "2m"},
}


def _containers(**container):
    return {"podTemplate": {"spec": {"containers": [container]}}}


# A spec, the field to blame, and words that both messages have.
BAD_SPECS = [
    ({"model": {}}, "model.source", "equired"),
    ({"model": {"source": "org/repo"}}, "model.source", "write hf://OWNER/REPOSITORY"),
    ({"model": {"source": "hf://org/repo/m.gguf"}}, "model.source", "goes in model.file"),
    ({"model": {"source": "pvc://Weights/m"}}, "model.source", "pvc://CLAIM/PATH"),
    ({"model": {"source": "pvc://weights/../etc"}}, "model.source", "no '..'"),
    ({"model": {"source": "file:///m", "revision": "v1"}}, "model.revision", "only for an hf:// source"),
    (
        {"model": {"source": "pvc://w/m", "cache": {"claimName": "c"}}},
        "model.cache",
        "only for an hf:// or s3:// source",
    ),
    ({"model": HUB | {"cache": {"claimName": "My_Claim"}}}, "cache.claimName", "lower-case"),
    ({"model": HUB | {"file": "Q4_0"}}, "model.file", "only for the llamacpp engine"),
    ({"model": HUB | {"contextLength": "128k"}}, "model.contextLength", "integer"),
    ({"model": HUB | {"servedName": ""}}, "model.servedName", "at least 1"),
    ({"model": HUB | {"tokenSecretRef": {"name": "hub"}}}, "tokenSecretRef.key", "equired"),
    ({"decode": {"replica": 2}}, "decode.replica", "unknown field"),
    ({"decode": {"replicas": -1}}, "decode.replicas", "greater than or equal to 0"),
    ({"decode": {"minTokens": 5}}, "decode.minTokens", "unknown field"),
    ({"decode": {"gpus": 4, "parallelism": {"tensor": 3}}}, "decode.parallelism", "gpus times nodes"),
    ({"prefill": {"gpus": 4, "parallelism": {"tensor": 2, "pipeline": 1}}}, "prefill.parallelism", "gpus times nodes"),
    ({"decode": {"gpus": 4, "parallelism": {"data": 3}}}, "decode.parallelism", "times data"),
    ({"decode": {"gpus": 1, "parallelism": {"data": 2}}}, "decode.parallelism", "times data"),
    ({"decode": {"gpus": 8, "nodes": 3, "parallelism": {"data": 2}}}, "decode.parallelism", "divisor of nodes"),
    ({"prefill": {"nodes": 2}}, "prefill.parallelism", "pipeline stages"),
    ({"prefill": {}, "decode": {"gpus": 4, "parallelism": {"tensor": 2}}}, "decode.parallelism", "pipeline stages"),
    ({"model": HUB | {"task": "embed"}, "prefill": {}}, "prefill", "only for model.task generate"),
    ({"model": HUB | {"task": "rerank"}, "rollout": {"check": {"enabled": True}}}, "rollout.check", "model.task"),
    ({"model": HUB | {"task": "embed"}, "engine": SGLANG}, "model.task", "use vllm or llamacpp"),
    ({"model": HUB | {"task": "embed"}, "rollout": {"canary": {"percent": 5}}}, "rollout.canary", "comparable"),
    ({"model": HUB | {"task": "embed", "fallback": "other"}}, "model.fallback", "cannot be compared"),
    ({"model": HUB | {"adapters": []}, "engine": SGLANG}, "model.adapters", "needs engine.type vllm"),
    ({"model": HUB | {"adapters": []}, "decode": {"gpus": 2, "parallelism": {"data": 2}}}, "model.adapters", "data"),
    ({"model": HUB | {"adapters": [HUB | {"name": "a"}] * 2}}, "model.adapters", "has a name twice"),
    ({"model": HUB | {"aliases": ["a"], "adapters": [HUB | {"name": "a"}]}}, "model.adapters", "the model's own"),
    ({"model": {"source": "oci://example.com/m:1", "cache": {"claimName": "c"}}}, "model.cache", "hf:// or s3://"),
    ({"model": HUB | {"chatTemplate": "{{ a }}" + "字" * 44_000}}, "model.chatTemplate", "over 130,000 bytes"),
    ({"rollout": {"canary": {"percent": 0}}}, "rollout.canary.percent", "1"),
    ({"prefill": {"gpus": 4}, "decode": {"gpus": 6}}, "prefill.gpus", "neither divides"),
    ({"prefill": {"gpus": 6, "parallelism": {"data": 2}}, "decode": {"gpus": 2}}, "prefill.gpus", "neither divides"),
    ({"prefill": {"args": ["--kv_cache_dtype", "fp8"]}}, "prefill.args", "put those flags in engine.args"),
    ({"prefill": {"args": ["--block-size=32"]}, "decode": {"args": ["--block-size=64"]}}, "prefill.args", "block size"),
    ({"prefill": {}, "decode": {"args": ["--speculative-config.method=mtp"]}}, "prefill.args", "speculative"),
    ({"engine": SGLANG, "prefill": {"args": ["--page-size=64"]}}, "prefill.args", "block size"),
    ({"engine": {"prefixMatchUnit": 32, "args": ["--block-size", "784"]}}, "engine.prefixMatchUnit", "does not divide"),
    ({"engine": SGLANG | {"prefixMatchUnit": 32}}, "engine.prefixMatchUnit", "picks its own"),
    ({"engine": SGLANG | {"args": ["--tp-size=2"]}}, "engine.args", "parallelism"),
    ({"engine": SGLANG | {"args": ["--enable-dp-attention"]}}, "engine.args", "parallelism.data"),
    ({"engine": SGLANG | {"args": ["--disaggregation-mode=decode"]}}, "engine.args", "add spec.prefill"),
    ({"engine": SGLANG | {"args": ["--hicache-size=100"]}}, "engine.args", "checkpoints.capacityPerWorker"),
    ({"engine": SGLANG | {"args": ["--enable-custom-logit-processor"]}}, "engine.args", "runs code"),
    ({"engine": SGLANG, "decode": {"args": ["--trust-request-chat-template"]}}, "decode.args", "runs any template"),
    ({"engine": SGLANG | {"transfer": {"backends": ["UCX", "LIBFABRIC"]}}}, "engine.transfer", "one back end"),
    ({"engine": {"transfer": {"rdmaResource": "ib"}}}, "engine.transfer.rdmaResource", "like rdma/ib"),
    ({"accelerator": {"resource": "mig-1g.24gb"}}, "accelerator.resource", "like nvidia.com/mig"),
    ({"accelerator": {"resource": "nvidia.com/mig-1g.24gb"}, "decode": {"gpus": 2}}, "decode.gpus", "only one MIG"),
    ({"accelerator": {"resource": "nvidia.com/gpu.shared"}}, "accelerator.resource", "--gpu-memory-utilization"),
    ({"prefill": {"args": ["--attention-backend", "TRITON_ATTN"]}}, "prefill.args", "attention back end"),
    ({"prefill": {}, "decode": {"args": ["--disable-hybrid-kv-cache-manager"]}}, "prefill.args", "hybrid cache"),
    ({"engine": SGLANG | {"args": ["--enable-custom-logit"]}}, "engine.args", "runs code"),
    ({"engine": SGLANG | {"args": ["--allow-auto-trunc"]}}, "engine.args", "cut a long prompt"),
    ({"engine": SGLANG | {"args": ["--disable-radix"]}}, "engine.args", "always turns it on"),
    ({"engine": SGLANG | {"args": ["--trust-request-chat"]}}, "engine.args", "runs any template"),
    ({"engine": {"args": ["--disable-prefix-caching"]}}, "engine.args", "--disable form"),
    ({"engine": {"args": ["--disable-prefix"]}}, "engine.args", "--disable form"),
    ({"prefill": {}, "decode": {"args": ['-sc={"method":"mtp"}']}}, "prefill.args", "speculative"),
    ({"prefill": {}, "decode": {"args": ["-ac.backend=TRITON_ATTN"]}}, "prefill.args", "attention back end"),
    ({"prefill": {"args": ["--mamba-ssm-cache-dtype=float16"]}}, "prefill.args", "hybrid cache"),
    ({"engine": {"type": "tgi"}}, "engine.type", "sglang"),
    ({"engine": {"args": ["--port", "1"]}}, "engine.args", "remove it"),
    ({"engine": {"args": ["--max_model_len=9"]}}, "engine.args", "set model.contextLength"),
    ({"engine": {"args": ["--kv-transfer-config.kv_role=kv_both"]}}, "engine.args", "add spec.prefill"),
    ({"engine": {"args": ["--kv-offloading-size=8"]}}, "engine.args", "set checkpoints.capacityPerWorker"),
    ({"engine": {"args": ["--block-size 256"]}}, "engine.args", "--flag=value"),
    ({"decode": {"args": ["-tp", "2"]}}, "decode.args", "parallelism"),
    ({"prefill": {"args": ["--data-parallel-size=2"]}}, "prefill.args", "parallelism.data"),
    ({"engine": {"env": [{"name": "VLLM_API_KEY", "value": "x"}]}}, "engine.env.name", "set by Cairn"),
    ({"engine": {"env": [{"name": "A", "value": "x", "valueFrom": {}}]}}, "engine.env.valueFrom", "keep one"),
    ({"engine": {"kernels": [{"name": "softmax"}]}}, "engine.kernels.name", "router-gemm"),
    ({"engine": {"kernels": [{"name": "indexer"}] * 2}}, "engine.kernels", "names a kernel twice"),
    ({"engine": LLAMACPP | {"kernels": [{"name": "indexer"}]}}, "engine.kernels", "not for the llamacpp engine"),
    ({"engine": {"env": {"A": "x"}}}, "engine.env", ""),
    ({"engine": LLAMACPP | {"args": ["--mlock"]}}, "engine.args", "only --parallel"),
    ({"engine": LLAMACPP, "decode": {"args": ["--parallel", "0"]}}, "decode.args", "1 or more"),
    ({"engine": LLAMACPP, "decode": {"nodes": 2}}, "decode.nodes", "use vllm"),
    ({"engine": LLAMACPP, "prefill": {"parallelism": {}}}, "prefill.parallelism", "not for the llamacpp engine"),
    ({"accelerator": {"computeCapability": "sm_120"}}, "accelerator.computeCapability", 'like "12.0"'),
    ({"accelerator": {"computeCapability": 10.3}}, "accelerator.computeCapability", ""),
    ({"accelerator": {"family": "Blackwell"}}, "accelerator.family", "lower-case"),
    ({"podTemplate": {"resources": {}}}, "podTemplate.resources", "unknown field"),
    (_containers(name="vllm"), "podTemplate.containers.name", "must be worker"),
    (_containers(name="worker", image="mine"), "podTemplate.containers.name", "set engine.image"),
    (
        _containers(name="worker", resources={"limits": {"nvidia.com/gpu": 4}}),
        "podTemplate.containers.resources.limits",
        "set the pool's gpus",
    ),
    (_containers(name="worker", resources={"limit": {}}), "resources.limit", "unknown field"),
    (_containers(name="worker", env={"NCCL_DEBUG": "INFO"}), "podTemplate.containers.env", ""),
    ({"engine": {"args": ["--tensor-parallel=2"]}}, "engine.args", "parallelism"),
    ({"model": HUB | {"chatTemplate": "/models/chat.jinja"}}, "model.chatTemplate", "not its path"),
    ({"model": HUB | {"chatTemplateKwargs": '{"a": 1}'}}, "model.chatTemplateKwargs", ""),
    ({"model": HUB | {"projector": "mmproj.gguf"}}, "model.projector", "only for the llamacpp engine"),
    ({"engine": {"args": ["--chat-template=a.jinja"]}}, "engine.args", "set model.chatTemplate"),
    ({"reasoning": {"history": "keep"}}, "reasoning.history", "preserve"),
    ({"reasoning": {"maxHistoryTokens": -1}}, "reasoning.maxHistoryTokens", "greater than or equal to 0"),
    ({"checkpoints": {"ttl": "1d"}}, "checkpoints.ttl", "like 90s"),
    ({"engine": {"args": ["--kv-offloading-size=64"]}}, "engine.args", "set checkpoints.capacityPerWorker"),
    ({"engine": {"args": ["--disable-log-stats"]}}, "engine.args", "load from its metrics"),
    ({"engine": {"args": ["--worker-cls=auto"]}}, "engine.args", "Cairn picks the class"),
    ({"engine": LLAMACPP, "checkpoints": {"capacityPerWorker": "4GB"}}, "checkpoints.capacityPerWorker", "like 512Mi"),
    ({"checkpoints": {"capacityPerWorker": 4096}}, "checkpoints.capacityPerWorker", "like 4096Mi"),
    ({"checkpoints": {"capacityPerWorker": "4Ki"}}, "checkpoints.capacityPerWorker", "too small for one checkpoint"),
    ({"rollout": {"maxSurge": 0}}, "rollout.maxSurge", "set one of them"),
    ({"rollout": {"drainTimeout": "0s"}}, "rollout.drainTimeout", "a second or more"),
    ({"rollout": {"check": {"timeout": "soon"}}}, "rollout.check.timeout", "a second or more"),
]


def _some(**fields):
    optional = {name: st.sampled_from(v) if isinstance(v, list) else v for name, v in fields.items()}
    return st.fixed_dictionaries({}, optional=optional)


_arguments = st.lists(
    st.sampled_from(["--parallel", "2", "-t=1", "-ngl", "-1", "--seed=1", "--port-x", "--no-enable_scale_out", "é\n"]),
    max_size=3,
)
_pool = _some(
    gpus=[0, 1, 4, None],
    nodes=[1, 2, 3],
    parallelism=_some(tensor=[1, 2, 4, 8], pipeline=[1, 2, 3], data=[1, 2, 4], expert=[True]),
    args=_arguments,
)
_sources = ["hf://a/b", "hf://é/b", "hf://a/b\n", "pvc://a", "pvc://a.b/..c", "pvc://a/..", "file:///", "file:///a b"]
_sections = {
    "model": st.builds(
        lambda source, rest: {"source": source} | rest, st.sampled_from(_sources), _some(revision=["v"], file=["f"])
    ),
    "prefill": _pool,
    "decode": _pool,
    "checkpoints": _some(
        capacityPerWorker=[0, 7, -1, 2**20 - 1, "1048576", "63.9Ki", "64Ki", "0Gi", "1.5Gi", "1.5", "٣"],
        ttl=["1.5h", "0.5s", "0.5s0.5s", "1s1h", "", 60],
    ),
    "rollout": _some(maxSurge=[0, 1, "25%"], maxUnavailable=[0, 1, None]),
}
# One section at a time, or nearly every spec would have something wrong with it.
doubtful_specs = st.builds(
    lambda engine, section: {"engine": {"type": engine}} | section,
    st.sampled_from(["vllm", "sglang", "llamacpp"]),
    st.one_of(st.fixed_dictionaries({name: section}) for name, section in _sections.items()),
)
