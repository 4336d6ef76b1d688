"""Reading the rules for `check` from a pipeline file, or from a file of their own."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from thadam_ros.checks.options import Rules
from thadam_ros.config.document import Document
from thadam_ros.config.file import PipelineFile
from thadam_ros.config.pipeline import read_pipeline_text
from thadam_ros.model.errors import ConfigError, Problem
from thadam_ros.text.yaml_tree import Map, Seq, read_yaml


def load_rules(path: Path) -> Rules:
    """Raises ConfigError with every mistake."""
    return _RulesDocument(read_pipeline_text(path, "rules"), str(path)).rules()


def rules_from(data: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> Rules:
    """The rules that a file with this content would give."""
    return _RulesDocument(json.dumps(data), "rules").rules()


class _RulesDocument(Document):
    """Of a pipeline file it reads only the rules, so a robot's variables need not be set."""

    has_version = False

    def _check_root(self) -> None:
        if isinstance(self._root, Seq):
            rules = self._root
            self._root, _ = read_yaml("expect:")
            self._root["expect"] = rules
        if not isinstance(self._root, Map):
            message = "this holds no rules; start from `thadam check SOURCE --init`"
            raise ConfigError([Problem((), "config.invalid", message, self.name, 1)])
        for key in PipelineFile.model_fields.keys() - Rules.model_fields.keys():
            self._root.pop(key, None)

    def rules(self) -> Rules:
        """The rules, if there is no mistake in them."""
        rules = self._validate(Rules)
        self.raise_errors(())
        return rules
