"""Users' text, made fit for a terminal or for a page that others will read."""

import dataclasses
import functools
import os
import re
import sys
import unicodedata
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, TextIO

__all__ = ["aligned", "printable", "without_absolute_paths", "without_secrets"]

_WIDTH = 80
_INVISIBLE = ("Cc", "Cf", "Cs", "Zl", "Zp")
_ABSOLUTE_PATH = re.compile(r"""(?x)
    (?: (?<![\w.~/\\<)\]}*%+-]) | (?<=\\[nt]) )     # Not inside a word or a relative path.
    (?: file:/+ | /(?!/) | (?<!:)//+ | ~\w[\w.-]*/ | [A-Za-z]:(?:\\+|/(?!/)) | \\\\+ ) (?=\S)
    (?P<folders> (?:
        # A folder's name may hold spaces, but it ends before the next clause, flag or path.
        (?: (?!;\s|\s--) [^/\\()"\n] | \([^/\\()\n]*\) )+ (?<![\s=:,;'\[])
        [/\\]+ (?=[^\s"',;)])
    )* )
    (?P<name> [\w.-]* )
""")
_HOMES = re.compile(r"(?:.*[/\\])?(?:home|Users)[/\\]+")

_HIDDEN = "***"
_USER_AND_PASSWORD = re.compile(r"""(?x)
    (?: (?<=\w\w:/) (?P<slashes> /* )      # A `Path` keeps only one slash of a URL's two.
        (?: [^\s/:@"]{0,256} : (?!\d+/) [^\s"]{0,2048} | [^\s/?"]{1,2048} ) (?=@)
      | (?<![^\s"'=(]) [\w.-]+ : [^\s/"]{1,2048}
        (?=@ (?!sha256:) (?: [a-zA-Z][\w-]* [./:] \w | \d+\.\d+\.\d ) )   # Not "val:map@0.5".
    )
""")
_IN_A_QUERY = re.compile(r"""(?<=[?&\#]) (?P<name> [\w.-]+ ) = (?=[^\s&"'])""", re.VERBOSE)
_QUERY_VALUE = re.compile(r"""[^\s&"']+ (?<![,)])""", re.VERBOSE)
_SIGNATURE = re.compile(r"(?i)(.*[-_])?(sig|signature|hmac|jwt)|key|code")
_ASSIGNMENT = re.compile(r"""(?x)
    (?<![\w.-]) (?P<name> (?P<flag> -- )? [\w.-]+ )
    (?: \\?["']? [ \t]* [=:] [ \t]* | (?(flag) [ \t]+ (?!--) | (?!) ) )
""")
_ASSIGNED_VALUE = re.compile(r"""(?x)
    (?! (?: \d+\.\d+ | None | null | [Tt]rue | [Ff]alse ) (?! [^\s,;)}] ) )
    (?: " (?: \\. | [^"\\] )* " | '[^']*' | \{ [^}]* \} | \[ [^]]* \]
      | (?i: (?:bearer|basic|token) [ ]+ )? [^\s&]+
    )
""")
# These three match a name's words, in lower case and with a space between them.
_SECRET = re.compile(r"""(?x)
    (?: pass(?:word|wd|phrase) | secret | credential | \b(?:pwd|creds|auth|authorization|cookie)
      | \b (?: api | access | account | app | auth | aws | bearer | client | encryption | kaggle
             | licen[cs]e | master | openai | private | refresh | secret | session | signing | ssh
             | subscription | wandb ) [ ]? (?: key | token )
    ) s? \b
    | \b (?: hf | github )? token $ | \b (?: db | smtp | user ) [ ] pass $
""")
_ABOUT_A_SECRET = re.compile(r".* (count|dir|env|file|len|length|method|name|path|size|type)")
_OF_A_VOCABULARY = re.compile(
    r"(.* )?(blank|bos|class|cls|d|dim|dist|drop|end|eos|eot|first|image|last|mask|max|min|n|next"
    r"|num|pad|padding|patch|per|reg|register|sep|sos|special|start|stop|unk|unknown) token"
)


def printable(text: str, stream: TextIO | None = None) -> str:
    """One line, with all that a terminal would act on or hide spelled out, as in `\\x1b`.

    So is every letter that the encoding of `stream` lacks.

        print(pn.text.printable(data.classes[0], sys.stdout))
    """
    if not text.isprintable():
        text = "".join(ascii(c)[1:-1] if unicodedata.category(c) in _INVISIBLE else c for c in text)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def aligned(rows: Sequence[Sequence[object]], *, right: Container[int] = ()) -> list[str]:
    """A line for each row, with its cells `printable` and in columns. `right` are flush right."""
    from rich.cells import cell_len  # Its tables take minutes for the rows of a whole test set.

    cells = [[printable(str(cell), sys.stdout) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return gap + cell if column in right else cell + gap

    return ["  ".join(map(padded, range(len(row)), row)).rstrip() for row in cells]


def outline(value: Any, indent: str = "", name: str = "") -> str:
    """Returns a model as the code that makes it, without the fields that have their defaults."""
    deeper = indent + "    "
    if type(value) is tuple:
        opening, closing, parts = "[", "]", [outline(inner, deeper) for inner in value]
        if not any(map(callable, value)):
            return printable(repr(without_secrets(value, name)))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        opening, closing = f"{type(value).__name__}(", ")"
        parts = [
            f"{field.name}={outline(inner, deeper, field.name)}"
            for field in sorted(dataclasses.fields(value), key=lambda field: bool(field.kw_only))
            if field.repr and repr(inner := getattr(value, field.name)) != repr(field.default)
        ]
    elif isinstance(value, str):
        return printable(repr(without_secrets(value, name)))
    else:
        return printable(getattr(value, "__name__", None) or repr(value))
    line = opening + ", ".join(parts) + closing
    if "\n" not in line and len(indent + line) <= _WIDTH:
        return line
    return "\n".join([opening, *(f"{deeper}{part}," for part in parts), indent + closing])


def notebook_shell() -> Any:
    """Returns IPython's shell if this is a notebook's kernel, and else None."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


def without_absolute_paths(text: str) -> str:
    """The text with each absolute path cut to its last name, and a home folder to `~`.

    pn.text.without_absolute_paths("pictures in /home/ada/scans")  # pictures in .../scans
    """
    return _ABSOLUTE_PATH.sub(_last_name, text)


def without_secrets(value: Any, name: str = "") -> Any:
    """A text, or lists and dicts of values, with `***` in the place of each secret.

    A secret is a URL's user, password or signature, or whatever stands under a name such as
    `api_key`, `token` or `password`: in a dict, or in a text as `--token x` or `token=x`. `name` is
    that of the whole value. Floats, booleans and None are never secrets.

        pn.text.without_secrets({"data": "s3://ada:x@scans", "hf_token": "y", "max_tokens": 9})
        # {"data": "s3://***@scans", "hf_token": "***", "max_tokens": 9}
    """
    return _shared(value, _is_secret(name), lambda text: text)


def as_text(value: Any, name: str) -> str:
    """A setting's value as `str` gives it, without its secrets."""
    return without_secrets(str(without_secrets(value, name)))


def without_url_secrets(text: str) -> str:
    """For a message, in which the word after `--token` is prose and not the token."""
    text = _USER_AND_PASSWORD.sub(lambda found: (found["slashes"] or "") + _HIDDEN, text)
    return _without_values(text, _IN_A_QUERY, _QUERY_VALUE, _signs_a_query)


def sharing(classes: Iterable[str] = ()) -> Callable[[Any], Any]:
    """A function that takes the secrets and the absolute paths out of a text, or of JSON.

    Those of `classes` that only look like paths, such as `/c/en/cat`, stay whole.
    """
    paths = {path[0] for name in classes for path in _ABSOLUTE_PATH.finditer(name)}
    whole = {path for path in paths if not _could_be_a_file(path)}

    def cut(text: str) -> str:
        return _ABSOLUTE_PATH.sub(lambda p: p[0] if p[0] in whole else _last_name(p), text)

    return lambda value: _shared(value, False, cut)


def classes_in(value: Any) -> list[str]:
    """The texts that nested dicts list under the key "classes"."""
    if not isinstance(value, Mapping):
        return []
    own = value.get("classes")
    names = [name for name in own if isinstance(name, str)] if isinstance(own, list) else []
    return names + [name for inner in value.values() for name in classes_in(inner)]


def _last_name(path: re.Match[str]) -> str:
    return "~" if _HOMES.fullmatch(path["folders"]) else f".../{path['name']}"


def _could_be_a_file(path: str) -> bool:
    before, root, *_ = *path.split("/"), ""
    return bool(before) or root in ("home", "Users") or os.path.lexists(f"/{root}")


def _shared(value: Any, is_secret: bool, finish: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {
            _shared(name, False, finish): _shared(inner, is_secret or _is_secret(name), finish)
            for name, inner in value.items()
        }
    if type(value) in (list, tuple):
        items = [
            _shared(inner, is_secret or _follows_a_secret_flag(before, inner), finish)
            for before, inner in zip([None, *value], value, strict=False)
        ]
        return items if isinstance(value, list) else tuple(items)
    if value is None or isinstance(value, bool | float):
        return value
    if is_secret and value != "":
        return _HIDDEN
    if not isinstance(value, str):
        return value
    text = without_url_secrets(value)
    return finish(_without_values(text, _ASSIGNMENT, _ASSIGNED_VALUE, _is_secret))


def _follows_a_secret_flag(before: Any, word: Any) -> bool:
    """In a command's words, such as `sys.argv`."""
    is_flag = isinstance(before, str) and before.startswith("--") and "=" not in before
    return is_flag and _is_secret(before) and not str(word).startswith("--")


def _without_values(
    text: str, names: re.Pattern[str], values: re.Pattern[str], is_secret: Callable[[str], bool]
) -> str:
    """Hides the match of `values` that follows each match of `names` with a secret's name."""
    kept, end = [], 0
    for found in names.finditer(text):
        is_named = found.start() >= end and is_secret(found["name"])
        if is_named and (value := values.match(text, found.end())):
            kept.append(text[end : value.start()])
            end = value.end()
    return _HIDDEN.join([*kept, text[end:]])


def _signs_a_query(name: str) -> bool:
    return bool(_SIGNATURE.fullmatch(name)) or _is_secret(name)


@functools.lru_cache(1024)  # A history repeats its names.
def _is_secret(name: object) -> bool:
    """Of a name in any spelling, such as `hub.api_key`, `X-Api-Key` or `apiKey`."""
    for part in str(name).split("."):
        words = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", part)).lower()
        is_innocent = _ABOUT_A_SECRET.fullmatch(words) or _OF_A_VOCABULARY.fullmatch(words)
        if _SECRET.search(words) and not is_innocent:
            return True
    return False
