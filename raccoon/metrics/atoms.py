"""Any text as one atom. Supermon has no quoted strings, so node daemons percent-encode theirs."""

from urllib.parse import quote, unquote

_EMPTY = "%"


def to_atom(text: str) -> str:
    return quote(text, safe="/:,=+@", errors="surrogatepass") or _EMPTY


def from_atom(atom: str) -> str:
    """Raises ValueError if the escapes are not UTF-8."""
    return "" if atom == _EMPTY else unquote(atom, errors="surrogatepass")
