"""Arrow's file system for S3 or Google Cloud Storage, for those who send and those who read."""

from __future__ import annotations

import os
import urllib.request
from collections.abc import Mapping
from datetime import timedelta
from typing import Any
from urllib.parse import SplitResult, urlsplit

import pyarrow.fs


def connect(
    settings: Mapping[str, Any], attempts: int, connect_seconds: int = 10, stall_seconds: int = 60
) -> pyarrow.fs.FileSystem:
    """That of a store with these `StoreOptions.settings`. Nothing is contacted yet."""
    endpoint = urlsplit(settings["endpoint"] or "")
    where = {"endpoint_override": endpoint.netloc or None, "scheme": endpoint.scheme or "https"}
    if settings["scheme"] == "gs":
        return pyarrow.fs.GcsFileSystem(
            retry_time_limit=timedelta(seconds=attempts * connect_seconds), **where
        )
    # With no region, the AWS library would look for one on the network.
    region = settings["region"] or os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION")
    return pyarrow.fs.S3FileSystem(
        access_key=settings["access_key_id"],
        secret_key=settings["secret_access_key"],
        region=region or "us-east-1",
        connect_timeout=connect_seconds,
        request_timeout=stall_seconds,
        retry_strategy=pyarrow.fs.AwsStandardS3RetryStrategy(max_attempts=attempts),
        proxy_options=_proxy_for(endpoint),
        allow_delayed_open=True,
        **where,
    )


def _proxy_for(endpoint: SplitResult) -> str | None:
    """The AWS library would pass over `https_proxy` and `no_proxy`."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(endpoint.scheme or "https") or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(endpoint.netloc or "s3.amazonaws.com"):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
