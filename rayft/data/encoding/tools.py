"""Tools and their calls, in the one form that chat templates know best."""

import json
from typing import Any

from rayft.data.encoding.values import as_list, decoded, is_empty
from rayft.data.reading.rows import BadRow, shown

_ARGUMENTS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = {"id", "toolUseId", "type", "index", "function", "name"}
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
_RESULT_PARTS = {"functionResponse", "function_response"}
_RESULT_KEYS = {"toolUseId": "tool_call_id", "id": "tool_call_id", "response": "content"}
_as_json = json.JSONEncoder(ensure_ascii=False, default=str).encode
_MAY_BE_NULL = ("default", "const", "example", "examples")


class Arguments(dict[str, Any]):
    """A call's arguments. Most templates take a mapping, and a few the JSON text."""

    as_written: str | None = None

    def as_json(self) -> str:
        return self.as_written or _as_json(self)


def tools_from(value: Any) -> list[Any] | None:
    if is_empty(value) or not value:
        return None
    if isinstance(stored := decoded(value, "tools"), dict) and "tools" in stored:  # Bedrock's toolConfig
        stored = stored["tools"] or []
    tools = []
    for tool in (_without_padding(decoded(item, "a tool")) for item in as_list(stored, "tools")):
        declared = isinstance(tool, dict) and (
            tool.get("functionDeclarations") or tool.get("function_declarations")
        )
        tools += as_list(declared, "functionDeclarations") if declared else [tool]  # Vertex groups them
    return list(map(_tool, tools)) or None


def calls_from(value: Any, what: str, unused: set[str]) -> list[dict[str, Any]]:
    calls = decoded(value, f"tool_calls of {what}")
    return [_call(call, what, unused) for call in (calls if isinstance(calls, list) else [calls])]


def result_from(content: Any, text_parts: tuple[str, ...]) -> Any:
    """A tool's result: as JSON text if it is a list or an object, unless that is a message's parts."""
    if not isinstance(content, list | dict):
        return content
    if isinstance(content, list) and content:
        kinds = [part.get("type") if isinstance(part, dict) else None for part in content]
        is_vertex = all(isinstance(part, dict) and part.keys() & _RESULT_PARTS for part in content)
        if is_vertex or all(kind in text_parts + _MEDIA_PARTS for kind in kinds):
            return content
    return _as_json(content)


def result_message(result: Any, what: str) -> dict[str, Any]:
    """Bedrock's toolResult or Vertex's functionResponse as a tool's message."""
    if not isinstance(result, dict):
        raise BadRow(f"a tool's result in {what} is {shown(result)}. Write it as an object")
    message: dict[Any, Any] = {_RESULT_KEYS.get(key, key): value for key, value in result.items()}
    message["role"] = "tool"
    if isinstance(result.get("content"), list):
        message["content"] = list(map(_result_part, result["content"])) or ""
    return message


def _result_part(block: Any) -> dict[str, Any]:
    if isinstance(block, dict) and block.get("json") is not None:
        block = _as_json(block["json"])
    return {"type": "text", **(block if isinstance(block, dict) else {"text": block})}


def has_null(value: Any) -> bool:
    if isinstance(value, dict):
        return any(item is None or has_null(item) for item in value.values())
    return isinstance(value, list) and any(map(has_null, value))


def _tool(tool: Any) -> Any:
    if not isinstance(tool, dict):
        return tool
    if isinstance(spec := tool.get("toolSpec"), dict):  # Bedrock's
        tool = {key: value for key, value in spec.items() if key != "inputSchema"}
        if isinstance(schema := spec.get("inputSchema"), dict):
            tool["parameters"] = decoded(schema.get("json", schema), "a tool's inputSchema")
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
    number = call.get("id", call.get("toolUseId"))
    identity = {} if number is None else {"id": number}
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
