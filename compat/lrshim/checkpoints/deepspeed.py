"""A DeepSpeed checkpoint, at any ZeRO stage, as GPT-NeoX and the Megatron forks also write it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrshim.checkpoints import files
from lrshim.checkpoints.checkpoint import (
    Checkpoint,
    Edit,
    first_missing,
    merged,
    missing_rank,
    no_scheduler,
    rewrite_file,
)
from lrshim.checkpoints.contents import Contents
from lrshim.checkpoints.torchfile.file import TorchFile
from lrshim.checkpoints.torchfile.nodes import view
from lrshim.dialects.megatron import flags, saved_arguments
from lrshim.dialects.scheduler import Finding
from lrshim.errors import CheckpointError
from lrshim.schedule.state import State
from lrshim.translate.evidence import Evidence
from lrshim.translate.facts import Facts

if TYPE_CHECKING:
    from lrshim.checkpoints.output import Plan
    from lrshim.translate.export import Conversion

_MODEL = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_(\d+)_model_states\.pt")
_OPTIMIZER = re.compile(r"(?:(?:\w+_)?zero_pp_rank_(\d+)|expp_rank_\d+)_mp_rank_(\d+)_optim_states\.pt")


class DeepSpeed(Checkpoint):
    layout = "DeepSpeed"

    def __init__(self, path: Path, tag: Path) -> None:
        super().__init__(path)
        self.tag = tag
        self.model_files, self.optimizer_files = _matching(tag, _MODEL), _matching(tag, _OPTIMIZER)

    @classmethod
    def at(cls, folder: Path) -> DeepSpeed | None:
        if _is_tag(folder):
            return cls(folder, folder)
        if (folder / "latest").is_file() or files.is_dangling(folder / "latest"):
            name = files.read_text(folder / "latest", most_mib=1).strip()
            if not any(path.name == name and _is_tag(path) for path in folder.iterdir()):
                raise CheckpointError(
                    f"{folder / 'latest'}: It names {name!r:.60}, which holds no checkpoint. Give a tag's folder."
                )
            return cls(folder, folder / name)
        tags = [path for path in folder.iterdir() if _is_tag(path)]
        return cls(folder, tags[0]) if len(tags) == 1 else None

    def saved(self, facts: Facts) -> Evidence:
        if not self.model_files:
            raise missing_rank(self.tag / "mp_rank_00_model_states.pt", 1)
        first = Contents(TorchFile(self.model_files[0]))
        self._check_ranks(first.count("dp_world_size") or 1, first.count("mp_world_size") or 1)
        others = (Contents(TorchFile(path)) for path in (*self.model_files[1:], *self.optimizer_files))
        evidence = merged(contents.evidence(facts.steps_per_epoch) for part in ([first], others) for contents in part)
        self.config = view(first.value("ds_config"))
        evidence.progress.loss_scaling |= view(self.config.get("fp16")).get("enabled") is True
        if (self.tag / "configs").is_dir():
            from lrshim.checkpoints import configs

            evidence.add(configs.facts_in(self.tag / "configs", facts.steps_per_epoch))
        if evidence.state is not None and not evidence.groups:
            cause = "There is no optimizer state, and DeepSpeed's schedulers do not set the rate when they load."
            fix = "The first update would use the warm-up's first rate. Import the scheduler from lrshim.deepspeed."
            evidence.findings += [Finding("first-rate", cause, fix)] if "last_batch_iteration" in evidence.state else []
        return evidence

    def _check_ranks(self, data_parallel: int, model_parallel: int) -> None:
        kinds = [
            {(int(found[1] or 0), int(found[2])): path for path in paths if (found := pattern.fullmatch(path.name))}
            for pattern, paths in ((_MODEL, self.model_files), (_OPTIMIZER, self.optimizer_files))
        ]
        model_parallel = max(model_parallel, *(part + 1 for ranks in kinds for _, part in ranks))
        for ranks in filter(None, kinds):
            last = ranks[max(ranks)]
            shards = max(data_parallel, max(ranks)[0] + 1) if "zero_pp_rank" in last.name else 1
            if absent := first_missing(ranks.keys(), [shards, model_parallel]):
                name = re.sub(r"zero_pp_rank_\d+", f"zero_pp_rank_{absent[0]}", last.name)
                name = re.sub(r"mp_rank_\d+", f"mp_rank_{absent[1]:02d}", name)
                raise missing_rank(last.with_name(name), shards * model_parallel)

    def prepare(self, state: State, saved: Evidence, facts: Facts) -> State:
        if not saved.groups:
            raise CheckpointError(
                f"{self.path}: It has no optimizer state, which is where DeepSpeed takes the first rate from. Save a "
                "checkpoint from the engine first, or call lrshim.resume on a scheduler from lrshim.deepspeed."
            )
        return state

    def evidence(self, facts: Facts) -> Evidence:
        evidence = self.saved(facts)
        if evidence.state is None and facts.step is None:
            raise no_scheduler(
                self.path, "If the script stepped its own, describe it with --scheduler, --set and --step."
            )
        return evidence

    def rewrite(
        self,
        plan: Plan,
        conversion: Conversion,
        saved: Evidence,
        in_engine: bool = True,
        step: int | None = None,
    ) -> None:
        setup = conversion._setup
        if step is None and setup.clock.unit == "sample":
            step = flags.iteration(setup)
        elif step is None:
            step = int(setup.counter // setup.clock.size) + setup.lead.updates

        def counters(edit: Edit) -> None:
            top = edit.contents.top
            if "global_steps" not in top:
                return
            if in_engine and not edit.contents.slots:
                edit.update(top, {"lr_scheduler": conversion.state_dict}, add=True)
            done, samples = edit.contents.count("global_steps"), edit.contents.count("global_samples")
            batch_size = samples // done if done and samples else self.config.get("train_batch_size") or 0
            edit.update(
                top,
                {
                    "global_steps": step,
                    "iteration": step,
                    "global_samples": step * batch_size,
                    "skipped_steps": setup.lead.updates,
                },
            )
            config: Any = view(top.get("ds_config"))
            edit.update(
                view(config.get("optimizer")).get("params"),
                {"lr": conversion.base_lrs[0]},
                "ds_config optimizer ",
            )
            if config and ("scheduler" in conversion.launch or config.get("scheduler")):
                edit.update(config, {"scheduler": conversion.launch.get("scheduler")}, "ds_config ", add=True)
            if setup.clock.unit == "sample":
                edit.update(top.get("args"), saved_arguments.after_launch(conversion.launch, setup), "args.")

        for path in (*self.model_files, *self.optimizer_files):
            rewrite_file(plan, path, conversion, counters)
        if self.tag != self.path:
            plan.left_out |= {path for path in self.path.iterdir() if path != self.tag and _is_tag(path)}
            if re.fullmatch(r"global_step\d+", self.tag.name) and self.tag.name != f"global_step{step}":
                plan.renamed[self.tag.name] = f"global_step{step}"
                plan.write_text(self.path / "latest", f"global_step{step}")
                plan.changed(self.path / "latest", f"{self.tag.name} -> global_step{step}")


def _matching(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    return sorted(path for path in folder.iterdir() if pattern.fullmatch(path.name))


def _is_tag(folder: Path) -> bool:
    return folder.is_dir() and bool(_matching(folder, _MODEL) or _matching(folder, _OPTIMIZER))
