"""What the environment and ~/.aws say, where Arrow does not ask or asks too far."""

from __future__ import annotations

import configparser
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

_KEY_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_KEY_SETTINGS = ("aws_access_key_id", "credential_process", "role_arn", "sso_account_id")


def default_endpoint() -> str | None:
    """The server that AWS's own tools would send to, if it is not AWS."""
    from_environment = os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL")
    return from_environment or _profile().get("endpoint_url") or None


def has_keys() -> bool:
    """Whether the AWS library will find keys without asking the machine's metadata service."""
    return any(map(os.getenv, _KEY_VARIABLES)) or any(map(_profile().get, _KEY_SETTINGS))


def _profile() -> Mapping[str, str]:
    name = os.getenv("AWS_PROFILE") or os.getenv("AWS_DEFAULT_PROFILE") or "default"
    files = (
        os.getenv("AWS_CONFIG_FILE", "~/.aws/config"),
        os.getenv("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
    )
    parser = configparser.RawConfigParser(strict=False)
    for file in files:
        with suppress(configparser.Error, ValueError, RuntimeError):
            parser.read(Path(file).expanduser(), encoding="utf-8-sig")
    sections = filter(parser.has_section, (name, f"profile {name}"))
    return {key: value for section in sections for key, value in parser.items(section)}
