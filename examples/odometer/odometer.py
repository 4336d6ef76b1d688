"""`odometer`: the distance that a robot has driven."""

import json

import numpy as np
import pyarrow as pa
from pydantic import Field

from thadam_ros.steps import Step, StepContext, StepOptions, StepSetup, flag, with_columns


class OdometerOptions(StepOptions):
    """Add the column `distance`, which is the length of the way so far."""

    x: str = Field("pose.pose.position.x", description="The column with the first coordinate.")
    y: str = Field("pose.pose.position.y", description="The column with the second.")
    max_move: float = Field(1.0, gt=0, description="A longer move is a jump, and does not count.")


class Odometer(Step):
    """Remembers the last place and the sum."""

    options_type = OdometerOptions
    reasons = {"jumped": "raise max_move, or check the localisation"}

    def __init__(self, options: OdometerOptions, setup: StepSetup) -> None:
        setup.at("x").number(options.x)
        setup.at("y").number(options.y)
        super().__init__(options, setup.with_column("distance", "f64", unit="m"))
        self.options = options
        self.last = [np.nan, np.nan]
        self.total = 0.0

    def apply(self, rows: pa.RecordBatch, context: StepContext) -> pa.RecordBatch:
        places = np.column_stack([rows[self.options.x], rows[self.options.y]])
        moves = np.hypot(*np.diff(places, axis=0, prepend=[self.last]).T)
        counted = np.where(moves <= self.options.max_move, moves, 0)
        distances = np.cumsum(np.append(self.total, counted))[1:]
        self.last = places[-1].tolist()
        self.total = float(distances[-1])
        rows = with_columns(rows, {"distance": pa.array(distances)})
        return flag(rows, moves > self.options.max_move, "jumped")

    def save(self) -> bytes:
        return json.dumps([self.last, self.total]).encode()

    def load(self, state: bytes) -> None:
        self.last, self.total = json.loads(state)
