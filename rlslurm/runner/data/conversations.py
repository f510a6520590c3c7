"""Map a row's own columns to a conversation, for supervised fine-tuning."""

import ast
import contextlib
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from .mapping import GSM8K, GSM8K_PROMPT, Mapping, Row, fields, is_empty, text

RESPONSES = ("response", "completion", "answer")
# ShareGPT's names for the roles.
ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


def _template(given: str) -> str:
    """A job gives a template, or the name of a column."""
    return given if "{" in given else f"{{{given}}}"


def _decoded(value: Any) -> Any:
    """In a CSV file a list or a flag is text: JSON, or as pandas or a spreadsheet writes it."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value.lower() if value.isalpha() else value)
        with contextlib.suppress(ValueError, RecursionError, SyntaxError, TypeError, MemoryError):
            return ast.literal_eval(value)
    return value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def turns_of(value: Any) -> list[Row] | None:
    """The messages with the keys role and content, or None if the value is no conversation."""
    turns = []
    for given in value if isinstance(value, list) else ():
        turn = {key: item for key, item in given.items() if item is not None} if isinstance(given, dict) else {}
        role, content = turn.pop("role", None) or turn.pop("from", None), turn.pop("content", turn.pop("value", ""))
        if not isinstance(role, str):
            return None
        role, content = role.strip().lower(), content if isinstance(content, list) else text(content)
        turns.append({"role": ROLES.get(role, role), "content": content, **turn})
    return turns or None


def _turns_in(value: Any, role: str) -> list[Row] | None:
    """A prompt's or a response's messages. Text counts if it spells them out, and the last is of this role."""
    if not isinstance(value, str):
        return turns_of(value)
    turns = turns_of(_decoded(value)) if re.match(r"\[\s*\{", value) else None
    # A response may well be a whole dialogue in JSON, which the model is to write.
    is_meant = turns and turns[-1]["role"] == role and (role == "user" or turns[0]["role"] == role)
    return turns if is_meant else None


class Conversations(Mapping):
    """A row's prompt is made and hashed as it is for RL, so that both hold out the same prompts of one source."""

    def __init__(self, spec: Row, media: dict[str, str]) -> None:
        super().__init__(spec, media)
        self.prompts: dict[str, Mapping] = {}
        asked = self.asked if "prompt" in spec else ["messages", "prompt", *self.asked]
        answered = fields(_template(spec["response"])) if "response" in spec else RESPONSES
        own = [spec["messages"]] if "messages" in spec else [*asked, *answered]
        self.columns = [*own, *fields(spec.get("system", ""))]

    def is_ready(self, row: Row) -> bool:
        return False

    def _column(self, row: Row) -> str:
        """The column that holds the whole conversation, if one does."""
        if "prompt" not in self.spec and "response" not in self.spec:
            return str(self.spec.get("messages", "messages" * ("messages" in row)))
        lacks_own = self.spec.get("inherited") and "prompt" in self.spec and not set(self.asked) <= set(row)
        return "messages" if lacks_own and "messages" in row else ""

    def _asking(self, row: Row) -> tuple[Mapping, Row]:
        """The mapping for the row's prompt, and the row as that needs it."""
        column = self._column(row)
        prompt = column or self.spec.get("prompt", "prompt" if "prompt" in row else GSM8K_PROMPT)
        if prompt not in self.prompts:
            self.prompts[prompt] = Mapping(
                {"prompt": prompt, "answer": "", "system": self.spec.get("system", "")}, self.media
            )
            self.prompts[prompt].keys = "data.prompt and data.response, or in data.messages"
        turns = turns_of(_decoded(row.get(column))) if column else _turns_in(row.get(prompt), "user")
        return self.prompts[prompt], row | {prompt: turns} if turns else row

    def hashes(self, row: Row) -> Iterator[int]:
        mapping, row = self._asking(row)
        return mapping.hashes(row)

    def _response(self, row: Row, where: str) -> list[Row]:
        given = self.spec.get("response") or next((name for name in RESPONSES if name in row), RESPONSES[0])
        names = fields(template := _template(given))
        if not names:
            sys.exit("data.response has no {column} in it, so every response would be the same")
        if lacking := [name for name in names if name not in row]:
            sys.exit(
                f"{where} has no column {lacking[0]!r}; it has: {', '.join(row):.500}. Name yours in data.response"
            )
        if all(is_empty(row[name]) or row[name] == [] for name in names):
            sys.exit(f"{where} has nothing in the column {names[0]!r}")
        turns = _turns_in(row[names[0]], "assistant") if template == f"{{{names[0]}}}" else None
        return turns or [{"role": "assistant", "content": self.fill(template, row)}]

    def _messages(self, row: Row, where: str) -> tuple[list[Row], Row]:
        """The conversation, and the row as a prompt for RL, which has its images."""
        (mapping, row), column = self._asking(row), self._column(row)
        if column in row and len(turns_of(row[column]) or ()) < 2:
            sys.exit(
                f"{where}: the column {column!r} is not a list of two or more messages, each with a role and a "
                f"content: {row[column]!r:.200}"
            )
        asked = mapping.convert(row, where)
        last = [turn for turn in row[column][-1:] if turn["role"] == "assistant"] if column else None
        messages = turns_of(asked["prompt"] + (self._response(row, where) if last is None else last)) or []
        for turn in messages:
            if turn["role"] not in KNOWN_ROLES:
                sys.exit(f"{where} has the role {turn['role']!r:.50}, which is none of: {', '.join(KNOWN_ROLES)}")
            if turn["role"] == "assistant" and turn.get("weight") == 0:
                sys.exit(f"{where} has a message with the weight 0, and the trainer learns all of the assistant's")
            is_call = turn.keys() & {"tool_calls", "function_call"}
            if turn["role"] in ("user", "assistant") and is_empty(turn["content"]) and not is_call:
                sys.exit(f"{where} has a message of the {turn['role']}'s with no content")
        if not any(turn["role"] == "assistant" for turn in messages):
            sys.exit(f"{where} has no message from the assistant, so there is nothing in it to learn")
        if self.spec.get("system") and [turn["role"] for turn in messages[:2]] == ["system"] * 2:
            sys.exit(f"{where} has a system message already, and data.system would add another")
        return messages, asked

    def convert(self, row: Row, where: str) -> Row:
        messages, asked = self._messages(row, where)
        plain = [{"role": turn["role"], "content": text(turn["content"])} for turn in messages]
        more = {name: _decoded(row[name]) for name in ("tools", "enable_thinking") if not is_empty(row.get(name))}
        more = {name: value for name, value in more.items() if value != []}
        if not isinstance(more.get("tools", []), list) or more.get("enable_thinking", True) not in (True, False):
            sys.exit(f"{where}: the column 'tools' must hold a list, and 'enable_thinking' true or false")
        more |= {"messages": messages} if messages != plain else {}
        if not re.search(r"(?i)\.((nd)?jsonl?|[ct]sv), \w+ \d+$", where):
            more = _without_nulls(more)  # Parquet gives each tool call the arguments of all others, as nulls.
        return {
            "data_source": self.spec.get("name", GSM8K),
            "messages": plain,
            "extra_info": {},
            **({"as_json": json.dumps(more, ensure_ascii=False, default=text)} if more else {}),
            **{name: asked[name] for name in self.media.values() if name in asked},
        }
