"""Where the node serves its metrics."""

from __future__ import annotations

import ipaddress
from typing import Annotated

from pydantic import AfterValidator, Field

from thadam_ros.model.options import Options


def _check_address(text: str) -> str:
    try:
        return str(ipaddress.ip_address("127.0.0.1" if text == "localhost" else text))
    except ValueError:
        raise ValueError(f"{text!r} is not an IP address; write one such as 0.0.0.0") from None


class MetricsOptions(Options):
    """An HTTP server for Prometheus. It needs the extra `metrics`, and asks for no password."""

    port: int = Field(9464, ge=1, le=65535, description="The TCP port to listen on.")
    address: Annotated[str, AfterValidator(_check_address)] = Field(
        "127.0.0.1",
        description="The IP address to listen on. With `0.0.0.0`, other machines can reach it.",
    )
