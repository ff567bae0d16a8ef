"""Chat messages, in few words."""


def system(text, role="system"):
    return {"role": role, "content": text}


def user(text="Hi"):
    return {"role": "user", "content": text}


def answer(text, thought=None):
    return {"role": "assistant", "content": text} | ({"reasoning_content": thought} if thought else {})


def call(number, thought=None):
    function = {"name": "read", "arguments": {"path": f"file{number}"}}
    return answer("", thought) | {"tool_calls": [{"id": f"call0000{number}", "type": "function", "function": function}]}


def result(number):
    return {"role": "tool", "tool_call_id": f"call0000{number}", "name": "read", "content": "Text."}
