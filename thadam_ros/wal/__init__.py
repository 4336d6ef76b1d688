"""The write-ahead log (WAL), where live messages are kept raw until the tables have them."""
