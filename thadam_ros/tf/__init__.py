"""A recording's transforms, and looking poses up in them."""
