"""Sampling a topic's messages, and writing the pipeline file that suits them."""
