"""Options that name the variable with a server's key. They and the URLs are stored with the run; keys never are."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_NAME = r"[A-Z_][A-Z0-9_]*"
VARIABLE_NAME = rf"^{_NAME}$"
FOR_ONE_HOST = rf"[^\s,=/]+={_NAME}"
SEVERAL_HOSTS = " For several servers, write HOST=VARIABLE,HOST=VARIABLE."
# What config.yaml holds for options that were not given, in the runs of stored formats 1 and 2.
OLD_DEFAULTS = {
    "judge_key_variable": "OPENAI_API_KEY",
    "reward_key_variable": "RMKIT_API_KEY",
    "served_key_variable": "SERVED_API_KEY",
    "generator_key_variable": "VLLM_API_KEY",
}


def is_url(spec: object) -> bool:
    """Whether a policy, a reward or a judge is a server, rather than a model to load."""
    return isinstance(spec, str) and spec.lower().startswith(("http://", "https://"))


def named_variable(option: str, host: str, port: int) -> str | None:
    """The variable that a key option names for one server."""
    if "=" not in option:
        return option
    by_host = {name.lower(): variable for name, variable in (part.split("=") for part in option.split(","))}
    return by_host.get(f"{host}:{port}") or by_host.get(host)


def check_keys(flag: str, option: str | None, specs: Iterable[object]) -> None:
    """Raise ValueError, without showing the secret, if one would be stored or would go to another's server.

    `option` is the value of `flag`, and applies to the URLs among `specs`.
    """
    if option and not re.fullmatch(rf"{_NAME}|{FOR_ONE_HOST}(,{FOR_ONE_HOST})*", option):
        raise ValueError(f"{flag} takes the name of an environment variable, such as MY_API_KEY, and not the key.")
    hosts = set()
    for url in filter(is_url, specs):
        address = str(url).partition("://")[2]
        host = address.partition("/")[0]
        if "@" in host or "?" in address:
            raise ValueError(
                "A URL is stored with the run, so it takes no password or query. "
                f"Put the key in an environment variable, and name that with {flag}."
            )
        hosts.add(re.sub(r":\d*$", "", host).strip("[]").lower())
    if option and "=" not in option and len(hosts) > 1:
        first, second, *_ = sorted(hosts)
        raise ValueError(
            f"{flag} would send one key to both {first} and {second}. "
            f"Say whose it is, as in {flag} {first}={option}, with commas between hosts."
        )


def without_old_defaults(values: dict[str, Any], config: Path) -> dict[str, Any]:
    """The options in a YAML file, less the key variables that an old run stored although nobody had named them."""
    is_of_a_run = config.name == "config.yaml" and config.with_name("summary.json").is_file()
    old = {name for name, default in OLD_DEFAULTS.items() if values.get(name) == default}
    # Format 1 has no reward_key_variable. Format 2 has both defaults, which also tells a copy of its file.
    is_format_1 = is_of_a_run and "reward_key_variable" not in values
    if "judge_key_variable" in old and ("reward_key_variable" in old or is_format_1):
        return {name: value for name, value in values.items() if name not in old}
    return values
