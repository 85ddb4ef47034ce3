"""Tools and their calls, in the one form that chat templates know best."""

import json
from typing import Any

from rayft.data.encoding.values import as_list, decoded, is_empty
from rayft.data.reading.rows import BadRow, shown

_ARGUMENTS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = {"id", "type", "index", "function", "name"}
_MEDIA_PARTS = (
    "image",
    "image_url",
    "input_image",
    "audio",
    "audio_url",
    "input_audio",
    "video",
    "video_url",
)
_MAY_BE_NULL = ("default", "const", "example", "examples")


class Arguments(dict[str, Any]):
    """A call's arguments. Most templates take a mapping, and a few the JSON text."""

    as_written: str | None = None

    def as_json(self) -> str:
        return self.as_written or json.dumps(self, ensure_ascii=False, default=str)


def tools_from(value: Any) -> list[Any] | None:
    if is_empty(value) or not value:
        return None
    return [_tool(decoded(tool, "a tool")) for tool in as_list(value, "tools")] or None


def calls_from(value: Any, what: str, unused: set[str]) -> list[dict[str, Any]]:
    calls = decoded(value, f"tool_calls of {what}")
    return [_call(call, what, unused) for call in (calls if isinstance(calls, list) else [calls])]


def result_from(content: Any, text_parts: tuple[str, ...]) -> Any:
    """A tool's result: as JSON text if it is a list or an object, unless that is a message's parts."""
    if not isinstance(content, list | dict):
        return content
    if isinstance(content, list) and content:
        kinds = [part.get("type") if isinstance(part, dict) else None for part in content]
        if all(kind in text_parts + _MEDIA_PARTS for kind in kinds):
            return content
    return json.dumps(content, ensure_ascii=False, default=str)


def has_null(value: Any) -> bool:
    if isinstance(value, dict):
        return any(item is None or has_null(item) for item in value.values())
    return isinstance(value, list) and any(map(has_null, value))


def _tool(tool: Any) -> Any:
    if not isinstance(tool, dict):
        return tool
    tool = _without_padding(tool)
    if "function" in tool or "name" not in tool or "parameter_definitions" in tool:  # that is Cohere's form
        return tool
    function = {key: value for key, value in tool.items() if (key, value) != ("type", "function")}
    return {"type": "function", "function": function}


def _without_padding(schema: Any) -> Any:
    """A table gives each tool the parameters of all the others, as nulls."""
    if not isinstance(schema, dict):
        return list(map(_without_padding, schema)) if isinstance(schema, list) else schema
    return {
        key: value if key in _MAY_BE_NULL else _without_padding(value)
        for key, value in schema.items()
        if value is not None or key in _MAY_BE_NULL
    }


def _call(call: Any, what: str, unused: set[str]) -> dict[str, Any]:
    call = decoded(call, f"a tool call in {what}")
    function = decoded(call.get("function") or call, what) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"a tool call in {what} has no function name. Add it")
    key = next((key for key in _ARGUMENTS if not is_empty(function.get(key))), "arguments")
    unused.update(
        f"{name} (of a tool call)"
        for name, value in (call | function).items()
        if name != key and name not in _CALL_KEYS and not is_empty(value)
    )
    arguments = _arguments(function.get(key), f"the arguments of a tool call in {what}")
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _arguments(value: Any, what: str) -> Arguments:
    text = None
    while isinstance(value, str) and not is_empty(value):  # some files encode them twice
        text, value = value, decoded(value, what)
    if is_empty(value):
        return Arguments()
    if not isinstance(value, dict):
        raise BadRow(f"{what} are {shown(value)}. Write them as an object, with a name for each")
    arguments = Arguments(value)
    if text and text.lstrip("{ \t\n").startswith('"'):  # and not as pandas prints them
        arguments.as_written = text
    return arguments
