"""The release, and the version of the formats that it writes."""

VERSION = "0.1.0"
FORMAT_VERSION = 1
