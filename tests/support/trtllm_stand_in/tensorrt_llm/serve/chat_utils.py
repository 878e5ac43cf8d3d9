import json


def parse_chat_messages_coroutines(messages, model_config, multimodal_server_config=None):
    assert model_config.model_type

    async def load_media():
        return None, None

    return [_message(message) for message in messages], load_media(), [{} for _ in messages], []


def _message(message):
    content = message.get("content") or ""
    if not isinstance(content, str):
        content = "\n".join(part["text"] for part in content)
    kept = {key: message[key] for key in ("reasoning_content", "tool_call_id") if key in message}
    if calls := message.get("tool_calls"):
        kept["tool_calls"] = [call | {"function": _parsed(call["function"])} for call in calls]
    return {"role": message["role"], "content": content, "media": [], **kept}


def _parsed(function):
    return function | {"arguments": json.loads(function["arguments"])}
