"""Keeping credentials out of all that the guard prints, saves and sends. Reports get pasted into public trackers.

A credential is known by its place, by its form, or by being the value of a secret variable. Secret scanners do not fit:
they find lines for a person to review, and miss signed URLs and most tokens of this field.
"""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
from collections.abc import Iterable
from typing import Any

HIDDEN = "***"
_SHORTEST_KNOWN_VALUE = 8
_SECRET_VARIABLE = re.compile(r"(?i)TOKEN(?!IZER)|SECRET|KEY$|PASSW|_PASS$|_PWD$|CREDENTIAL|WEBHOOK|GPUGUARD_NOTIFY")
_NAME_OF_A_VALUE = re.compile(r"[a-z]+([_/.][a-z]+)*")
"""As in MONITOR_KEY=val_loss."""
_known_values: set[str] = set()

# By place

_SECRET_NAME = (
    r"(?:pass(?:word|wd|phrase)|(?<![a-z])(?<!ward )(?:pass|pwd|pw|auth|sig|sas|dsn)"
    r"|secrets?|credentials?|signature|cookie"
    r"|(?<!pad_)(?<![be]os_)(?<!unk_)(?<!mask_)(?<!cls_)(?<!per_)token|access[_-]?key[_-]?id"
    r"|(?:api|access|secret|private|account|auth|wandb|license)[_-]?key|(?-i:(?<=[A-Z]_)KEY))"
)
_QUOTED = r"""[bfr]?\\?(?:"[^"\n]*(?:"|$)|'[^'\n]*(?:'|$))"""
_NAMED_TEXT = re.compile(rf"""(?im)({_SECRET_NAME}\\?["']?\]?(?:: ?\w+)?\s*(?:==?|[:,])\s*)({_QUOTED})""")
# A bare word after `token=` is a variable in a line of code, and after `token: ` mostly prose.
_NAMED_WORD = re.compile(rf"""(?i)({_SECRET_NAME}(?:=|: ))([^\s"'&,;()\[\]{{}}]+)(?![^\s"'&,;)\]}}])""")
_EXPRESSION = re.compile(
    r"None|True|False|\d{1,5}|\d\.\d+\b.*|[A-Za-z]+([._][A-Za-z]+)+|pass(word|wd)|token|secret|key|pwd?"
)
# A password may hold brackets, and be any word. In a line of code, a name or a call stands in its place.
_PASSWORD = re.compile(r"""(?i)(pass(?:word|wd|phrase)(?:=| = |: ))([^\s"'&,;]+)""")
_CODE = re.compile(r"[A-Za-z_]+([._]\w+)*[(\[].*|[A-Za-z]+([._][A-Za-z]+)+\)*|(None|pass(word|wd)|pwd?|\*+)\)*")
_OPTION = re.compile(
    rf"""(?i)((?<![\w-])--[\w-]{{0,40}}{_SECRET_NAME}(?:=["']?|(?:["']?,)?\s+["']?)"""
    r"""|(?<![\w-])(?:-u|--user)(?:["'], ["']| )[^\s:]+:|sshpass["',]* ["']?-p["',]* ?["']?)[^\s"',]+"""
)
_HEADER = re.compile(r"""(?i)(authorization\\?["']?\]?\s*[:=,]\s*[bf]?\\?["']?(?:[a-z]+ )?|\bbearer )[\w.~+/=*-]{3,}""")
_LOGIN = re.compile(r"(?i)((?:login|authenticate|Auth|credentials|\bauth ?= ?)\()([^()\n]*)")
_PRIVATE_KEY = re.compile(r"(-----BEGIN [A-Z ]*PRIVATE KEY-----)(?:\\n|[\w\s+/=|])+")

_URL = re.compile(r"""(?i)(?<![\w+.-])([a-z][\w+.-]{0,30})://([^\s"'<>`]+)""")
_ADDRESS_SCHEME = re.compile(
    r"(?i)(\w+\+)?(https?|wss?|s?ftps?|ssh|git|tcp|env|file|s3a?|gc?s|az|abfss?|wasbs?|hdfs|oss|r2|hf|sqlite|etcd"
    r"|rediss?|postgres(ql)?|mysql|mongodb|amqps?|socks5h?|wandb-artifact|memory|dbfs|oci|viewfs)(\+\w+)?"
)
"""In any other URL, such as one of Apprise's, even the host may be a token."""
_HOOK_HOST = re.compile(r"(?i)^hooks?\.|webhook|ntfy|telegram|hc-ping")
_HOOK_PATH = re.compile(r"""(url: /(?:services/|api/webhooks/|webhook\w*/|hooks/|bot(?=\d)))[^\s"']+""")
_QUERY_VALUE = re.compile(r"""([?&#][\w.%-]+=)(?!\d\.\d)[^\s&"'<>`)]+""")

# By form

_KNOWN_PREFIX = re.compile(
    r"(?<![\w-])(?:hf_[A-Za-z0-9]{20}|gh[pousr]_\w{12}|github_pat_|glpat-|xox[a-z]-|sk-[\w-]{16}|[sr]k_(?:live|test)_"
    r"|A[KS]IA[A-Z0-9]{12}|AIza[\w-]{12}|ya29\.|eyJ[\w-]{8}|pypi-Ag|wandb_v1_|nvapi-|\d{8,10}:AA)[\w.-]*"
)
_LONG_WORD = re.compile(r"(?<![\w/.+-])(?!_Z|GPU-|MIG-)[\w+/-]{24,}(?![\w/+-]|\.\w)={0,2}")
_UNBROKEN = re.compile(r"[A-Za-z0-9]{20,}")
_CHANGE_OF_KIND = re.compile(r"[a-z](?=[A-Z\d])|[A-Z](?=\d)|\d(?=[A-Za-z])")
_PLAIN_WORD = re.compile(r"[a-z]{5,}")


def redact(text: str) -> str:
    """Replace each credential, and keep what a reader needs: a URL's host and file, a header's name, the error."""
    for value in _list_known_values():
        text = text.replace(value, HIDDEN)
    return _redact_patterns(text)


def redact_all(data: Any) -> Any:
    """Redact each text in a JSON value."""
    redact_once = functools.cache(redact)  # the stacks of a large job repeat a few lines many times

    def walk(value: Any) -> Any:
        if isinstance(value, str):
            return redact_once(value)
        if isinstance(value, dict):
            return {key: walk(item) for key, item in value.items()}
        return [walk(item) for item in value] if isinstance(value, (list, tuple)) else value

    return walk(data)


def remember(values: Iterable[str]) -> None:
    """These are secret wherever they show, and so they go from this process's command line too."""
    values = list(values)
    _known_values.update(values)
    hide_from_ps(values)


def hide_from_ps(values: Iterable[str]) -> None:
    """Overwrite them in the memory from which Linux shows every user the command line. ``sys.argv`` is a copy."""
    if sys.platform != "linux":
        return
    with open("/proc/self/cmdline", "rb") as file:
        shown = hidden = file.read()
    for value in map(os.fsencode, values):
        hidden = hidden.replace(value, b"*" * len(value))
    address = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "program_invocation_name").value
    if hidden != shown and address and ctypes.string_at(address, len(shown)) == shown:
        ctypes.memmove(address, hidden, len(hidden))


def copy_environment() -> dict[str, str]:
    """``os.environ.copy()`` fails if another thread removes a variable meanwhile."""
    return {name: value for name in os.environ if (value := os.environ.get(name)) is not None}


def _list_known_values() -> list[str]:
    variables = [
        value
        for name, value in copy_environment().items()
        if _SECRET_VARIABLE.search(name) and not (name.upper().endswith("KEY") and _NAME_OF_A_VALUE.fullmatch(value))
    ]
    values = _known_values.union(word for value in variables for word in value.split() if word[0] not in "/~")
    return sorted((value for value in values if len(value) >= _SHORTEST_KNOWN_VALUE), key=len, reverse=True)


def _redact_patterns(text: str) -> str:
    text = _PRIVATE_KEY.sub(rf"\1{HIDDEN}", text)
    text = _URL.sub(_redact_url, text)
    text = _QUERY_VALUE.sub(rf"\1{HIDDEN}", text)  # requests names a URL without its host too
    text = _HOOK_PATH.sub(rf"\1{HIDDEN}", text)
    text = _HEADER.sub(rf"\1{HIDDEN}", text)
    text = _OPTION.sub(rf"\1{HIDDEN}", text)
    text = _NAMED_TEXT.sub(rf'\1"{HIDDEN}"', text)
    text = _PASSWORD.sub(lambda found: found[0] if _is_no_password(found) else found[1] + HIDDEN, text)
    text = _NAMED_WORD.sub(_redact_named_word, text)
    text = _LOGIN.sub(lambda call: call[1] + re.sub(_QUOTED, f'"{HIDDEN}"', call[2]), text)
    text = _KNOWN_PREFIX.sub(HIDDEN, text)
    return _LONG_WORD.sub(lambda word: HIDDEN if _looks_random(word[0]) else word[0], text)


def _redact_url(url: re.Match[str]) -> str:
    scheme, rest = url[1], url[2]
    if not _ADDRESS_SCHEME.fullmatch(scheme):
        return url[0] if rest.startswith("...") else f"{scheme}://{HIDDEN}"
    if login := re.match(r"(?:[^/?#:]*:(?!\d+[/?]).*|[^/?#]*)@", rest):  # a password may hold any character
        rest = f"{HIDDEN}@{rest[login.end() :]}"
    host, slash, path = rest.partition("/")
    if re.fullmatch(r"[^@:\[]+:[^@]*[A-Za-z][^@]*", host):  # no port, so a login that was cut off before its host
        return f"{scheme}://{HIDDEN}"
    if path and (_HOOK_HOST.search(host) or "webhook" in path):
        path = HIDDEN
    elif scheme.lower().startswith("http"):
        path = _UNBROKEN.sub(lambda part: HIDDEN if _looks_random(part[0]) else part[0], path)
    return f"{scheme}://{host}{slash}{path}"


def _is_no_password(found: re.Match[str]) -> bool:
    is_prose = found[1].endswith(": ") and re.fullmatch(r"[a-z]+\.?", found[2])
    return bool(is_prose or (_CODE.fullmatch(found[2]) and not found[1].isupper()))


def _redact_named_word(found: re.Match[str]) -> str:
    name, value = found[1], found[2]
    is_password = name.lower().startswith("pass") and name.endswith("=")
    is_shell_variable = name.isupper() and name.endswith("=")
    is_code = not is_shell_variable and _EXPRESSION.fullmatch(value)
    is_prose = not (is_password or is_shell_variable) and re.fullmatch(r"[A-Za-z][a-z]{0,11}\.?", value)
    return found[0] if is_code or is_prose else name + HIDDEN


def _looks_random(word: str) -> bool:
    """A key has digits and letters in turn. A class's name has few digits, and a path breaks into short words."""
    has_all_kinds = all(re.search(kind, word) for kind in ("[a-z]", "[A-Z]", r"\d"))
    is_wordy = sum(map(len, _PLAIN_WORD.findall(word))) >= 0.4 * len(word)
    if has_all_kinds and not is_wordy and len(_CHANGE_OF_KIND.findall(word)) >= len(word) / 5:  # base64
        return True
    return "/" not in word and any(len(re.findall(r"\d+", part)) >= 3 for part in _UNBROKEN.findall(word))
