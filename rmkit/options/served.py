"""Options of a policy that a server runs."""

from __future__ import annotations

from pydantic import Field

from rmkit.options.base import Options
from rmkit.options.keys import SEVERAL_HOSTS, is_url

URL_TOO = " Or the base URL of an OpenAI-compatible server, such as http://localhost:8000/v1."
is_served = is_url


class ServedPolicyOptions(Options):
    """A policy behind an OpenAI-compatible server."""

    served_model: str | None = Field(
        default=None, description="The model's name at the URL in --model. By default, the only one that is served."
    )
    served_key_variable: str | None = Field(
        default=None,
        description="The environment variable that holds the server's API key. By default, a server on this machine "
        "gets SERVED_API_KEY, https://api.openai.com gets OPENAI_API_KEY, and any other gets no key." + SEVERAL_HOSTS,
    )
    served_concurrency: int = Field(default=8, gt=0, le=256, description="Concurrent requests to the server.")
    served_timeout: float = Field(
        default=600.0, gt=0, description="Maximum seconds to wait for one answer, including retries."
    )
