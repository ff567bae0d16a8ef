"""What the scripted models say: they always think, and then call a tool or answer."""

from itertools import pairwise

REASONING_TOKENS, ANSWER_TOKENS = 200, 80
END_THINK = "\n</think>\n\n"
OPEN_CALL = "<tool_call>\n<function=read>\n<parameter=path>\n"
CLOSE_CALL = "\n</parameter>\n</function>\n</tool_call>"
# Two calls, in pieces that end wherever a parser may stop: a continuation then starts from a token of the script.
TWO_CALLS = (
    "<tool_call>\n<function=jot>\n",
    "<parameter=note>\n",
    "\n</parameter>\n<parameter=mode>\n",
    "7" + CLOSE_CALL,
    "\n<tool_call>\n<function=find>\n",
    "<parameter=glob>\n",
)
NOTE_TOKENS, CRAB = 30, ("ĠðŁ", "¦", "Ģ")
AFTER_NUMBER = CLOSE_CALL + TWO_CALLS[4]
ADDED = (END_THINK, OPEN_CALL, CLOSE_CALL, *TWO_CALLS, AFTER_NUMBER)


def token_ids(vocabulary):
    return vocabulary | {token: len(vocabulary) + n for n, token in enumerate(ADDED)}


def branches(ids):
    """The first token of each. `drift` is an answer in tokens that the tokeniser would not choose."""
    return {"call": ids[OPEN_CALL], "answer": ids["Here"], "drift": ids["The"]}


def successors(ids):
    """Every (token, next token) pair of the script. Ġ is a space and Ċ a newline."""
    words = [t for t in ids if len(t) > 5 and t[0] == "Ġ" and t[1:].isascii() and t[1:].islower() and t[1:].isalpha()]
    thought, answer = words[:REASONING_TOKENS], words[REASONING_TOKENS:][:ANSWER_TOKENS]
    note = words[REASONING_TOKENS + ANSWER_TOKENS :][:NOTE_TOKENS]
    chains = [
        ["Ċ", "Let", *thought, END_THINK],
        [END_THINK, OPEN_CALL, "notes", CLOSE_CALL, "<|im_end|>"],
        [END_THINK, "Here", *answer, "<|im_end|>"],
        [END_THINK, "The", "Ġpre", "fill", "s", answer[0]],
        ["ĊĊ", "Here"],
        [*TWO_CALLS[:2], "Dear", *note[:10], *CRAB, *note[10:], *TWO_CALLS[2:], "logs", CLOSE_CALL],
        ["7", AFTER_NUMBER, TWO_CALLS[5]],
    ]
    return [(ids[a], ids[b]) for chain in chains for a, b in pairwise(chain)]


def second_choices(ids):
    """Pairs that hold only if a request bans all of the branches."""
    return [(ids[END_THINK], ids[TWO_CALLS[0]])] if TWO_CALLS[0] in ids else []
