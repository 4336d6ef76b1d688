"""The `object_store` sink, and what the environment and ~/.aws say where Arrow does not ask."""

from __future__ import annotations

import configparser
import ipaddress
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import unquote, urlsplit

from pydantic import AfterValidator, Field, SecretStr, field_validator, model_validator

from thadam_ros.model.errors import UsageError
from thadam_ros.model.options import Duration, Id, Options, PositiveSize, Switch, parse_duration
from thadam_ros.store.records import INCIDENTS, TAGS

_FORMS = "write s3://bucket/folder, gs://bucket/folder or file:///folder"
_AWS_HOSTS = (".amazonaws.com", ".amazonaws.com.cn")
_KEY_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_KEY_SETTINGS = ("aws_access_key_id", "credential_process", "role_arn", "sso_account_id")


def _check_url(text: str) -> str:
    """No message repeats the URL, since a wrong one may hold a password."""
    scheme, separator, rest = text.partition("://")
    if scheme not in ("s3", "gs", "file") or not separator or not rest.strip("/"):
        raise ValueError(f"this is not a store's URL; {_FORMS}")
    if (scheme == "file") != rest.startswith("/"):
        raise ValueError(f"this URL has the wrong number of slashes; {_FORMS}")
    if scheme != "file" and ("@" in rest or "?" in rest):
        raise ValueError("a URL holds no keys or options; use access_key_id and the other keys")
    parts = [part for part in (unquote(rest) if scheme == "file" else rest).split("/") if part]
    if scheme != "file" and {".", ".."} & set(parts):
        raise ValueError(f"a bucket has no . or .. folders; {_FORMS}")
    return f"{scheme}://{'/' * (scheme == 'file')}{'/'.join(parts)}"


def _check_endpoint(text: str) -> str:
    with suppress(ValueError):
        url = urlsplit(text.strip())
        is_bare = not (url.username or url.password or url.query or url.path.strip("/"))
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and is_bare:
            return f"{url.scheme}://{url.netloc}"
    raise ValueError(
        "this is not an endpoint; write https://host or https://host:port, and no more"
    )


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class KeepFor(Options):
    """How long after it was written a file that has been sent is deleted."""

    keep_for: Duration = Field(description="Delete a file that has been sent once it is this old.")


class StoreOptions(Options):
    """A folder in a store, and how it is reached."""

    url: Annotated[str, AfterValidator(_check_url)] = Field(
        description="`s3://bucket/folder`, `gs://bucket/folder` or `file:///folder`. A bucket "
        "must exist, and the keys must be allowed to list, read and write it. A folder is "
        "created, but not under `/media` or `/mnt` with no drive mounted."
    )
    endpoint: Annotated[str, AfterValidator(_check_endpoint)] | None = Field(
        None,
        description="The URL of the server. The default is `$AWS_ENDPOINT_URL`, or "
        "`endpoint_url` in `~/.aws/config`, or else AWS.",
    )
    region: str | None = Field(
        None, description="The default is `$AWS_REGION`, or else `us-east-1`."
    )
    allow_http: Switch = Field(False, description="Allow an `http` endpoint on another machine.")
    access_key_id: SecretStr | None = Field(
        None,
        exclude=True,
        description="The default is the one that the AWS library finds. It reaches no log or "
        "stored file.",
    )
    secret_access_key: SecretStr | None = Field(
        None,
        exclude=True,
        description="The default is the one that the AWS library finds. It reaches no log or "
        "stored file.",
    )

    @model_validator(mode="before")
    @classmethod
    def _fill_in_endpoint(cls, data: Any) -> Any:
        is_s3 = isinstance(data, dict) and str(data.get("url")).startswith("s3:")
        return (
            data | {"endpoint": default_endpoint()}
            if is_s3 and data.get("endpoint") is None
            else data
        )

    @model_validator(mode="after")
    def _check_access(self) -> StoreOptions:
        if bool(self.access_key_id) != bool(self.secret_access_key):
            raise ValueError("give both access_key_id and secret_access_key, or neither")
        if self.access_key_id and not self.url.startswith("s3:"):
            raise ValueError("access keys are for s3:// alone; remove them")
        url = urlsplit(self.endpoint or "")
        if url.scheme == "http" and not (self.allow_http or _is_loopback(url.hostname or "")):
            raise ValueError("an http endpoint is not encrypted; use https, or set allow_http")
        return self

    @property
    def target(self) -> str:
        """What tells this destination from every other. Two servers may have one bucket's name."""
        return f"{self.url} at {self.endpoint}" if self.endpoint else self.url

    @property
    def is_private(self) -> bool:
        """Whether it is on an S3 server other than AWS."""
        host = urlsplit(self.endpoint or "").hostname
        return self.url.startswith("s3:") and bool(host and not host.endswith(_AWS_HOSTS))

    @property
    def secrets(self) -> dict[str, str | None]:
        """The keys that were given, by their names."""
        given = {"access_key_id": self.access_key_id, "secret_access_key": self.secret_access_key}
        return {name: own.get_secret_value() if own else None for name, own in given.items()}

    def settings(self) -> dict[str, Any]:
        """What `connect` takes, as data that JSON can hold."""
        place = {"endpoint": self.endpoint, "region": self.region}
        return {"scheme": self.url.partition(":")[0], **place, **self.secrets}

    def check_keys(self) -> None:
        """Raise UsageError where the AWS library would ask the machine's metadata service."""
        if self.is_private and not (self.access_key_id or _has_keys()):
            raise UsageError(
                f"there are no keys for {self.endpoint}; set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or put them in ~/.aws/credentials"
            )


class UploadOptions(StoreOptions):
    """What is copied where, how fast, and what becomes of the local files."""

    source: Id | None = Field(
        None,
        alias="from",
        description="The id of the sink whose files are sent. The default is the only Parquet "
        "sink.",
    )
    local_retention: KeepFor | Literal["keep_until_pressure", "delete_after_upload"] = Field(
        "keep_until_pressure",
        description="When a file that has been sent is deleted: once `max_disk` or "
        "`min_free_disk` needs its room, at once, or at an age.",
    )
    max_rate: PositiveSize | None = Field(
        None,
        description="The most bytes to send each second, on average. A file leaves in pieces of "
        "up to 10 MiB, each at the link's own speed.",
    )
    incidents: Switch = Field(True, description="Send incidents too, ahead of tables.")

    @field_validator("local_retention", mode="before")
    @classmethod
    def _check_retention(cls, value: Any) -> Any:
        """Give one message for a wrong value, where pydantic would give one for each form."""
        if isinstance(value, dict) and set(value) == {"keep_for"}:
            parse_duration(value["keep_for"])
        elif value not in ("keep_until_pressure", "delete_after_upload"):
            raise ValueError("write keep_until_pressure, delete_after_upload or { keep_for: 7d }")
        return value

    @property
    def keep_sent_for(self) -> int | None:
        """The age at which a file that has been sent is deleted, if there is one."""
        if isinstance(self.local_retention, KeepFor):
            return self.local_retention.keep_for
        return 0 if self.local_retention == "delete_after_upload" else None

    def areas(self, sinks: list[str]) -> list[str]:
        """What it sends, most urgent first. Unless `from` is given, that is all of `sinks`."""
        first = [TAGS, INCIDENTS] if self.incidents else [TAGS]
        return list(dict.fromkeys([*first, *([self.source] if self.source else sinks)]))


class UploadSink(Options):
    """Copies another sink's finished files to an object store, such as S3.

    Its config is never stored.
    """

    id: Id = Field(description="The sink's name, as logs and diagnostics show it.")
    kind: Literal["object_store"]
    config: UploadOptions | None = Field(None, exclude=True)


def default_endpoint() -> str | None:
    """The server that AWS's own tools would send to, if it is not AWS."""
    from_environment = os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL")
    return from_environment or _profile().get("endpoint_url") or None


def _has_keys() -> bool:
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
