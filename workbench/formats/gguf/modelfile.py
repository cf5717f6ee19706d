"""The Modelfile from which Ollama makes a model, with the chat template translated from Jinja to Go's."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from workbench.formats.blocks import Origin
from workbench.storage.side_files import GGUF_FILE

_SYSTEM, _QUESTION, _ANSWER = (f"WorkbenchMarks{role}" for role in ("System", "Question", "Answer"))
_ROLES = {_SYSTEM: "system", _QUESTION: "user", _ANSWER: "assistant"}
_SAMPLING = {"temperature": "temperature", "top_k": "top_k", "top_p": "top_p", "repetition_penalty": "repeat_penalty"}


def sampling(generation: Mapping[str, Any]) -> dict[str, float]:
    """The settings that the model's authors chose for sampling, by transformers' names."""
    chosen = {name: generation.get(name) for name in _SAMPLING if generation.get("do_sample")}
    return {name: value for name, value in chosen.items() if type(value) in (int, float) and value > 0}  # type: ignore[misc,operator]


def modelfile(origin: Origin) -> str:
    lines = [f"FROM ./{GGUF_FILE}"]
    if template := _template(origin.tokenizer):
        lines.append(f'TEMPLATE """{template}"""')
    stops = (origin.tokenizer.decode([token]) for token in origin.stops)
    # A Modelfile has no escapes. Ollama stops at the tokens that the GGUF names either way.
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.strip() and stop.isprintable() and '"' not in stop]
    lines += [f"PARAMETER {_SAMPLING[name]} {value}" for name, value in sampling(origin.generation).items()]
    return "\n".join(lines) + "\n"


def _template(tokenizer: Any) -> str | None:
    """None for a model without a template, or with one that does more than put fixed text around each message."""
    alone, short = _between(tokenizer, _QUESTION), _between(tokenizer, _SYSTEM, _QUESTION)
    long = _between(tokenizer, *[_QUESTION, _ANSWER] * 2, _QUESTION)
    if not alone or not long or long[1:3] != long[3:5] or (long[0], long[-1]) != tuple(alone):
        return None
    opening, prompt = map(_literal, alone)
    # Where the template takes no system message, the text goes before the first question.
    before, after = map(_literal, short[:2]) if short else (opening, _literal("\n\n"))
    is_last = "eq (len (slice $.Messages $i)) 1"
    return (
        f"{{{{ if .System }}}}{before}{{{{ .System }}}}{after}{{{{ else }}}}{opening}{{{{ end }}}}"
        "{{ range $i, $_ := .Messages }}"
        f'{{{{ if eq .Role "user" }}}}{{{{ .Content }}}}'
        f"{{{{ if {is_last} }}}}{prompt}{{{{ else }}}}{_literal(long[1])}{{{{ end }}}}"
        f'{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}'
        f"{{{{ if not ({is_last}) }}}}{_literal(long[2])}{{{{ end }}}}"
        "{{ end }}{{ end }}"
    )


def _between(tokenizer: Any, *marks: str) -> list[str] | None:
    """The text that the template puts before, between and after messages, without the token that Ollama adds."""
    messages = [{"role": _ROLES[mark], "content": mark} for mark in marks]
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except Exception:  # A template raises what it likes.
        return None
    if tokenizer.bos_token and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]:
        text = text.removeprefix(tokenizer.bos_token)
    pieces = re.split(f"({'|'.join(_ROLES)})", text)
    return pieces[::2] if tuple(pieces[1::2]) == marks else None


def _literal(text: str) -> str:
    """Go's syntax for text that stays text. It has no quote inside, since three of those would end the template."""
    return f'{{{{ "{"".join(_escaped(text))}" }}}}' if text else ""


def _escaped(text: str) -> Iterator[str]:
    return ("\\u0022" if letter == '"' else json.dumps(letter, ensure_ascii=False)[1:-1] for letter in text)
