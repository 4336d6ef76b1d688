"""Converting recordings that have an end: bags, and what a WAL retains."""
