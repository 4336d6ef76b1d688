"""Evaluating expressions on a source, for every question and rule that takes one."""
