"""Gives each command line on standard input to vLLM's own parser. Runs in vLLM's environment.

Prints, for each, the connectors that vLLM's classes make of it, and the bytes that it would offload.
"""

import json
import sys
from types import SimpleNamespace

from vllm.config import CacheConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser


def connectors(arguments):
    if arguments.kv_transfer_config is None:
        return []
    cache = CacheConfig(kv_offloading_size=arguments.kv_offloading_size)
    config = SimpleNamespace(kv_transfer_config=arguments.kv_transfer_config, cache_config=cache)
    # This is the step that replaces NIXL, when offload is asked for by its flag.
    VllmConfig._post_init_kv_transfer_config(config)
    found = [(KVConnectorFactory.get_connector_class(config.kv_transfer_config), config)]
    if found[0][0] is MultiConnector:
        assert MultiConnector.all_children_support_hma(config.kv_transfer_config), "a hybrid model would not start"
        found = MultiConnector._get_connector_classes_and_configs(config)
    settings = [one.kv_transfer_config for _, one in found]
    return [[one.kv_connector, one.kv_role, one.get_from_extra_config("cpu_bytes_to_use", None)] for one in settings]


def main():
    parser, serve = FlexibleArgumentParser(), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    results = []
    for command in json.load(sys.stdin):
        arguments = parser.parse_args(command)
        serve.validate(arguments)
        # These are otherwise first checked once the weights are being loaded.
        if arguments.tool_call_parser:
            assert arguments.tool_call_parser in ToolParserManager.list_registered(), arguments.tool_call_parser
        if arguments.reasoning_parser:
            assert arguments.reasoning_parser in ReasoningParserManager.list_registered(), arguments.reasoning_parser
        results.append(connectors(arguments))
    print(json.dumps(results))


if __name__ == "__main__":
    main()
