"""Tool calls that data to train on must not teach, told from the messages alone, so that stored answers count too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rmkit.data.example import FunctionCall, Message, Text
from rmkit.policy.base import MALFORMED, UNREAD_CALL


def malformed_turns(response: Text, tools: Sequence[Any] | None) -> list[int]:
    """The places of the turns whose call cannot be read, or fits no tool. A sound call that gives an error is none."""
    if isinstance(response, str):
        return []
    refused = set()
    asking = 0
    for place, turn in enumerate(response):
        if turn["role"] == "assistant":
            asking = place
        elif MALFORMED in turn["content"]:
            refused.add(asking)
    return [
        place
        for place, turn in enumerate(response)
        if turn["role"] == "assistant"
        and (place in refused or _fits_no_tool(turn, tools or (), is_last=place == len(response) - 1))
    ]


def _fits_no_tool(turn: Message, tools: Sequence[Any], *, is_last: bool) -> bool:
    """No reply says whether the last turn could be read."""
    definitions = {tool["function"].get("name"): tool["function"] for tool in tools if "function" in tool}
    if not definitions:
        return False
    if is_last and "tool_calls" not in turn:
        return bool(UNREAD_CALL.search(turn["content"]))
    calls = [call["function"] for call in turn.get("tool_calls", ())]
    return not all(call["name"] in definitions and _fits(call, definitions[call["name"]]) for call in calls)


def _fits(call: FunctionCall, definition: dict[str, Any]) -> bool:
    """Whether it has the required arguments, and no unknown one."""
    schema = definition.get("parameters")
    if not isinstance(schema, dict) or not isinstance(schema.get("properties"), dict):
        return True
    given = call["arguments"].keys()
    required = schema["required"] if isinstance(schema.get("required"), list) else ()
    is_open = bool(schema.get("additionalProperties"))
    return all(name in given for name in required) and (is_open or given <= schema["properties"].keys())


def without_loss_on_malformed(response: Text, tools: Sequence[Any] | None) -> Text:
    """Those turns stay as context, so that a model still learns what to do after one."""
    if isinstance(response, str):
        return response
    places = malformed_turns(response, tools)
    return [{**turn, "loss": False} if place in places else turn for place, turn in enumerate(response)]
