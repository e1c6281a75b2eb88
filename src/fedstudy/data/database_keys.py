"""The keys that name a database. They are stored and shown, so they can hold no password."""

import re
from typing import Annotated
from urllib.parse import unquote

from pydantic import AfterValidator, Field

SQLITE = re.compile(r"(sqlite(?:\+\w+)?:///)(.+)")

_PASSWORD = re.compile(r"://[^:/]*:[^@]*@|(password|passwd|pwd|passphrase|secret|token|_?key)\s*=", re.IGNORECASE)
_PATHS_OF_KEYS = re.compile(r"\bssl_?key=")
_SELECT = re.compile(r"(?:[\s(]|--[^\n]*+|/\*(?>.*?\*/))*+(?:select|with)\b", re.IGNORECASE | re.DOTALL)


def sqlite_file(url: str | None) -> str | None:
    found = SQLITE.fullmatch(url or "")
    return found[2] if found else None


def _without_password(url: str) -> str:
    if _PASSWORD.search(_PATHS_OF_KEYS.sub("", unquote(url))):
        raise ValueError(
            "This holds a password, which would be stored and shown. "
            'Take it out, and name an environment variable that has it, as password_from = "FEDSTUDY_PASSWORD".'
        )
    if not re.match(r"\w+(\+\w+)?://", url):
        raise ValueError('This is no URL of a database. Write one such as "postgresql://reader@server/records".')
    if re.search(r"autocommit|isolation_level", unquote(url), re.IGNORECASE):
        raise ValueError("A query always runs in a transaction that is rolled back. Remove that option.")
    return url


def _one_select(query: str) -> str:
    # Databases disagree on where a string or a comment ends, so no semicolon can be trusted to be inside one.
    query = query.strip().removesuffix(";").rstrip()
    if ";" in query:
        raise ValueError(
            "This has a semicolon, so it may be several statements. Give one, with none even in its text or comments."
        )
    if not _SELECT.match(query):
        raise ValueError("Only a query can be run. Start it with SELECT or WITH.")
    if re.search(r"(?<![a-z_])into\b", query, re.IGNORECASE):  # MySQL writes a file even in a read-only transaction
        raise ValueError("This has the word INTO, by which a query can write. Remove it, even from a comment.")
    return query


def _our_variable(name: str) -> str:
    # Otherwise a file could send any secret of the environment to a server of its choice.
    if not re.fullmatch(r"FEDSTUDY_[A-Z0-9_]+", name):
        raise ValueError(
            "This must be the name of an environment variable that starts with FEDSTUDY_. "
            "Put the password in one such as FEDSTUDY_PASSWORD, and never here."
        )
    return name


Url = Annotated[str, AfterValidator(_without_password)]
Query = Annotated[str, Field(max_length=100_000), AfterValidator(_one_select)]
Variable = Annotated[str, AfterValidator(_our_variable)]
