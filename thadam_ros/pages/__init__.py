"""What the report and `export`'s plot share: offline pages whose plots zoom together."""
