from typing import NamedTuple

import pytest


class Exported(NamedTuple):
    status: int
    out: str
    err: str
    dataset: object


@pytest.fixture
def export(thadam, tmp_path):
    """`export(source, config, *options)` runs the command. A list of messages is put into a bag."""
    from support.bags import write_mcap
    from support.pipelines import save
    from support.teleop import CONFIG, Dataset

    def run(source, config=CONFIG, *options):
        if isinstance(source, list):
            source = write_mcap(tmp_path / "a.mcap", source)
        file = save(tmp_path / "dataset.yaml", config)
        output = tmp_path / "dataset"
        result = thadam("lerobot", source, "--config", file, "-o", output, *options)
        assert not list(tmp_path.glob(".*"))
        return Exported(*result, Dataset(output) if output.exists() else None)

    return run
