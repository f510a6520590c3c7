"""Map a row's own columns to verl's."""

import hashlib
import json
import re
import sys
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]
MAX_ROW = 1 << 26
GSM8K = "openai/gsm8k"
GSM8K_PROMPT = '{question} Let\'s think step by step and output the final answer after "####".'
# {column}; {{word}} and {{{column}}} keep one pair. Other braces, as in \boxed{} or JSON, are text.
FIELD = re.compile(r"\{\{(?P<word>[^{}]*)\}\}|(?P<braced>\{\{)?\{(?P<column>\w[\w ()#?/.-]*)\}(?(braced)\}\})")
MEDIA = {"image": "images", "video": "videos", "audio": "audios"}


def text(value: Any, inner: bool = False) -> str:
    """A number stays as JSON had it, and otherwise has no exponent and no .0 at its end."""
    if isinstance(value, str) and not inner:
        return value
    if isinstance(value, (float, Decimal)):
        return getattr(value, "written", "") or f"{Decimal(str(value).removesuffix('.0')):f}"
    if isinstance(value, list):
        return f"[{', '.join(text(item, True) for item in value)}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{text(key, True)}: {text(item, True)}' for key, item in value.items())}}}"
    if isinstance(value, int) or inner:
        return json.dumps(value, ensure_ascii=False, default=text)
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _is_plain(value: Any) -> bool:
    if value is None or isinstance(value, (str, int, float, Decimal)):
        return True
    return isinstance(value, (list, dict)) and all(map(_is_plain, value.values() if isinstance(value, dict) else value))


def is_empty(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value is None or value != value


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(turn, dict) and {"role", "content"} <= set(turn) for turn in value
    )


def _boxed(answer: str) -> str | None:
    """What the last \\boxed holds. TeX takes one without braces too."""
    _, found, rest = answer.replace("\\fbox", "\\boxed").rpartition("\\boxed")
    depth, rest = 0, rest.lstrip()
    if found and rest[:1] != "{":
        return rest.partition("$")[0].strip() if "$" in rest else None
    for brace in re.finditer(r"\\.|[{}]", rest if found else ""):
        if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
            return rest[1 : brace.start()].strip()
    return None


def fields(template: str) -> list[str]:
    return [match["column"] for match in FIELD.finditer(template) if match["column"]]


class Mapping:
    keys = "data.prompt and data.answer"
    """The keys of a job that name its columns, for messages."""

    def __init__(self, spec: Row, media: dict[str, str]) -> None:
        prompt = spec.get("prompt", GSM8K_PROMPT)
        self.spec, self.prompt = spec, prompt if "{" in prompt else f"{{{prompt}}}"  # Or the name of a column.
        self.asked, self.answer = fields(self.prompt), spec.get("answer", "answer")
        others = fields(f"{spec.get('system', '')} {spec.get('reference', '')}")
        self.columns = [name for name in (*self.asked, *others, self.answer) if name]
        self.media = MEDIA | media
        self.left_out: set[str] = set()
        if not self.asked:
            sys.exit("data.prompt has no {column} in it, so every prompt would be the same")

    def is_ready(self, row: Row) -> bool:
        """Whether the row is in a trainer's form already, and the job does not map its columns."""
        ready = "prompt" in row and ("reward_model" in row or "reward_spec" in row)
        if ready and self.spec.get("inherited") and not set(self.columns) <= set(row):
            return True
        return ready and "prompt" not in self.spec and "answer" not in self.spec

    def fill(self, template: str, row: Row) -> str:
        def fill(match: re.Match[str]) -> str:
            name = match["column"]
            value = row.get(name) if name else match["word"]
            value = "" if value is None or value != value else text(value)
            return value if name and not match["braced"] else f"{{{value}}}"

        return FIELD.sub(fill, template) if template else ""

    def _chat(self, row: Row) -> Any:
        if self.is_ready(row):
            return row["prompt"]
        if self.prompt == f"{{{self.asked[0]}}}" and _is_chat(chat := row.get(self.asked[0])):
            # A last turn of the assistant's would give the answer away.
            return chat[:-1] if chat and chat[-1]["role"] == "assistant" else chat
        return None

    def hashes(self, row: Row) -> Iterator[int]:
        """What makes two rows the same prompt: the values that fill it, or its whole text; with its images."""
        media = b""
        for item in (item for name in self.media.values() if name in row for item in _as_list(row[name])):
            content = item.get("bytes") or item if isinstance(item, dict) else item
            media += content if isinstance(content, bytes) else text(content).encode()
        if (chat := self._chat(row)) is None:
            yield _prompt_hash([row.get(name) for name in self.asked], media)
            yield _prompt_hash([self.fill(self.prompt, row)], media)
        elif _is_chat(chat):
            yield _prompt_hash([turn["content"] for turn in chat if turn["role"] != "system"], media)
        else:
            yield _prompt_hash([chat], media)

    def _truth(self, value: Any, where: str) -> Any:
        whole, pattern = text(value), self.spec.get("answer_pattern")
        way = self.spec.get("extract", "" if "answer" in self.spec else "gsm8k")
        if pattern:
            last = [*re.finditer(pattern, whole)][-1:]
            found, wanted = last[0][last[0].lastindex or 0] if last else None, f"match {pattern} (data.answer_pattern)"
        elif way == "boxed":
            found, wanted = _boxed(whole), "have a whole \\boxed{…} (data.extract)"
        elif way:
            line = whole.rpartition("####")[2].strip().partition("\n")[0].strip() if "####" in whole else ""
            number = re.fullmatch(r"(-?([1-9]\d{0,2}(,\d{3})+|\d+|(?=\.\d))(\.\d+)?)\.?", line)
            found = number[1].replace(",", "") if number else None
            wanted = "end in #### and a plain number (GSM8K's form; data.answer takes any column)"
        else:
            return value if isinstance(value, (list, dict)) else whole.strip()
        if found is None:
            sys.exit(f"{where}: the answer {whole[-200:]!r} does not {wanted}")
        return found

    def convert(self, row: Row, where: str) -> Row:
        spec = self.spec
        if self.is_ready(row):
            if "system" in spec and not spec.get("inherited"):
                sys.exit(f"{where} is in verl's form, so data.system would not be used: put it in the rows")
            return row | ({"data_source": spec["name"]} if "name" in spec else {})
        if lacking := [name for name in self.columns if name not in row]:
            sys.exit(
                f"{where} has no column {lacking[0]!r}; it has: {', '.join(row):.500}. "
                f"Name yours in {self.keys}; in a template, {{{{word}}}} keeps its braces"
            )
        empty = [name for name in self.columns if is_empty(row[name])]
        if self.answer in empty or (empty and set(self.asked) <= set(empty)):
            sys.exit(f"{where} has nothing in the column {self.answer if self.answer in empty else self.asked[0]!r}")
        chat = self._chat(row) or [{"role": "user", "content": self.fill(self.prompt, row)}]
        system, answer = self.fill(spec.get("system", ""), row), row[self.answer] if self.answer else ""
        kept = {name: _as_list(row[name]) for name in self.media.values() if name in row}
        extra = {name: value for name, value in row.items() if _is_plain(value)}
        self.left_out |= row.keys() - extra.keys() - kept.keys()
        for kind, name in self.media.items() if len(extra) < len(row) or kept or MEDIA.keys() & row else ():
            if (marks := text(chat).count(f"<{kind}>")) != len(kept.get(name, [])):
                sys.exit(
                    f"{where} has {marks} <{kind}> in its prompt and {len(kept.get(name, []))} in the column {name!r}: "
                    f"data.prompt needs one for each, and the override data.{kind}_key names the column"
                )
        if isinstance(row.get("extra_info"), dict):  # verl looks there for tools_kwargs.
            extra |= extra.pop("extra_info", {})
        if "answer" in spec or "reference" in spec:
            extra["reference_response"] = self.fill(spec.get("reference", ""), row) or text(answer)
        return {
            "data_source": spec.get("name", GSM8K),
            "prompt": [*([{"role": "system", "content": system}] if system else []), *chat],
            **({} if "answer" in spec else {"ability": "math"}),
            "reward_model": {"style": "rule", "ground_truth": self._truth(answer, where)},
            "extra_info": extra,
            **kept,
            **{name: row[name] for name in ("agent_name", "env_class") if name in row},
        }


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _prompt_hash(parts: list[Any], media: bytes) -> int:
    """White space, and the two ways to write an accent, make no difference."""
    return digest(unicodedata.normalize("NFC", "\0".join([" ".join(text(part).split()) for part in parts])), media)


def digest(words: str, tail: bytes = b"") -> int:
    return int.from_bytes(hashlib.sha256(words.encode(errors="replace") + tail).digest()[:8], "big")
