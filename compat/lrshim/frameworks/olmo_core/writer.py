"""OLMo-core's checkpoint has no scheduler to rewrite, so its writer only refuses."""

from __future__ import annotations

from lrshim.checkpoint.writer import CheckpointWriter, Groups
from lrshim.errors import CheckpointError
from lrshim.optimizer.state import OptimizerState
from lrshim.schedule.state import State


class OlmoWriter(CheckpointWriter):
    def fit_schedule(self, schedule: State, optimizer: OptimizerState | None) -> tuple[State, Groups]:
        cause = "OLMo-core takes its schedule from its config, so lrshim only reads it."
        raise CheckpointError(cause, "Choose another --into.")
