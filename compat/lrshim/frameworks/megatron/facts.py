"""What Megatron's arguments show, beyond the facts that every framework has."""

from __future__ import annotations

from dataclasses import dataclass

from lrshim.run.facts import ABSENT, Fact, Facts


@dataclass(frozen=True, eq=False, repr=False)
class MegatronFacts(Facts):
    is_bridge: Fact[bool] = ABSENT
    uses_distributed_optimizer: Fact[bool] = ABSENT
    uses_fsdp: Fact[bool] = ABSENT
    data_parallel: Fact[int] = ABSENT
    #: True if the saved run was launched with --no-load-rng, and has saved its random state since.
    was_launched_without_rng: Fact[bool] = ABSENT
