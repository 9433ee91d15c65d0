"""Tells which of a configuration's values are secrets, by their key's name or by their own form."""

import re
from typing import Any

NOT_STORED = ", not stored>"  # ends what stands for a secret, or for an object that no file holds
SECRET = f"<secret{NOT_STORED}"

_NAMES = r"token|secret|passw(?:or)?d|pwd|credentials?|auth|authorization|cookie|api[_-]?key|key"
_SECRET_NAME = re.compile(rf"(^|[_-])({_NAMES})$", re.IGNORECASE)
# In this field a key is often a column's name, and a token a piece of text. Any other is taken for a secret.
_PLAIN_NAME = re.compile(
    r"(^|[_-])((answer|solution|question|prompt|input|output|label|target|reward|score|text|column|field|sort)[_-]key"
    r"|(stop|start|end|eos|bos|pad|sep|unk|mask|special|think|answer|open|close)[_-]token)$",
    re.IGNORECASE,
)
_SECRET_FORM = re.compile(
    r"://[^/\s:@]*:[^/\s@]+@"  # a password in a URL
    rf"|[?&](\w+[_-])?(?i:{_NAMES}|sig|signature)=[^&\s]"
    r"|\b(sk-|hf_|gh[pous]_|github_pat_|xox[bp]-|AIza|AKIA)[\w-]{16,}|\bBearer [\w.~+/-]{8,}"
)


def without_secrets(value: Any, key: str = "") -> Any:
    """JSON data, with `SECRET` in the place of each text that is or holds one."""
    if isinstance(value, dict):
        return {name: without_secrets(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item, key) for item in value]
    is_named = _SECRET_NAME.search(key) and not _PLAIN_NAME.search(key)
    return SECRET if isinstance(value, str) and (is_named or _SECRET_FORM.search(value)) else value
