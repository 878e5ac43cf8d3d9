"""A plugin for vLLM's --tool-parser-plugin and --reasoning-parser-plugin, like those of models."""

from vllm.reasoning import ReasoningParserManager
from vllm.reasoning.deepseek_r1_reasoning_parser import DeepSeekR1ReasoningParser
from vllm.tool_parsers import ToolParserManager
from vllm.tool_parsers.hermes_tool_parser import Hermes2ProToolParser


@ReasoningParserManager.register_module("until_filename")
class UntilFilename(DeepSeekR1ReasoningParser):
    start_token = "<reponame>"
    end_token = "<filename>"


@ToolParserManager.register_module("in_brackets")
class InBrackets(Hermes2ProToolParser):
    tool_call_start_token = "[["
    tool_call_end_token = "]]"
