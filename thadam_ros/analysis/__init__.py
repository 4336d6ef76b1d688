"""Reading the finished tables."""
