"""OLMo-core's Trainer with a small Llama of its own. Each of its checkpoints has the experiment's config."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from loops import absent_packages, shared_job

absent_packages.stand_in_for("bettermap", "cached_path", "pandas")

import cached_path  # noqa: E402

cached_path.cached_path = lambda path, **others: Path(path)  # it also downloads, and these paths are local

from olmo_core.config import Config  # noqa: E402
from olmo_core.data import NumpyDataLoaderConfig, TextDataLoaderBase  # noqa: E402
from olmo_core.data.collator import DataCollator  # noqa: E402
from olmo_core.nn.transformer import TransformerConfig  # noqa: E402
from olmo_core.optim import OptimConfig, Scheduler  # noqa: E402
from olmo_core.train import Duration, TrainerConfig, callbacks  # noqa: E402
from olmo_core.train.train_module import TransformerTrainModuleConfig  # noqa: E402

TOKENS = shared_job.BATCH * shared_job.LENGTH


@dataclass
class Experiment(Config):
    model: TransformerConfig
    data_loader: NumpyDataLoaderConfig
    train_module: TransformerTrainModuleConfig
    trainer: TrainerConfig


class Loader(TextDataLoaderBase):
    total_batches = 1000

    def _iter_batches(self):
        for step in range(self.batches_processed, self.total_batches):
            yield {"input_ids": shared_job.batch(step, {"rank": self.dp_rank, "ranks": self.dp_world_size})}

    def get_mock_batch(self):
        return {"input_ids": shared_job.batch(0, {"rank": 0, "ranks": self.dp_world_size})}

    def reshuffle(self, epoch=None, **others):
        self._epoch = epoch

    def state_dict(self):
        return {"batches_processed": self.batches_processed}

    def load_state_dict(self, state):
        self.batches_processed = state["batches_processed"]


def _experiment(request):
    model = TransformerConfig.llama_like(d_model=16, vocab_size=40, n_layers=1, n_heads=2, hidden_size_multiple_of=8)
    module = TransformerTrainModuleConfig(
        rank_microbatch_size=TOKENS // request["ranks"],
        max_sequence_length=shared_job.LENGTH,
        optim=OptimConfig.from_dict({"lr": shared_job.PEAK, "type": "adamw", **request.get("optim", {})}),
        scheduler=Scheduler.from_dict(request["scheduler"]),
        max_grad_norm=request.get("clipping"),
    )
    trainer = TrainerConfig(
        save_folder=request["save"],
        max_duration=Duration.tokens(request["steps"] * TOKENS),
        metrics_collect_interval=1000,
        async_bookkeeping=False,
    )
    saver = callbacks.CheckpointerCallback(request["save_at"], pre_train_checkpoint=False, save_async=False)
    trainer = trainer.with_callback("checkpointer", saver).with_callback("config", callbacks.ConfigSaverCallback())
    return Experiment(model, NumpyDataLoaderConfig(global_batch_size=TOKENS, seed=0), module, trainer)


def run(request, updates):
    os.environ.update(LOCAL_RANK=str(request["rank"]), LOCAL_WORLD_SIZE=str(request["ranks"]))
    dist.init_process_group("gloo", f"file://{request['store']}", rank=request["rank"], world_size=request["ranks"])
    config = _experiment(request)
    module = config.train_module.build(config.model.build(init_device="meta"))
    loader = Loader(collator=DataCollator(pad_token_id=0), work_dir=request["save"], global_batch_size=TOKENS)
    trainer = config.trainer.build(module, loader)
    trainer.callbacks["config"].config = config.as_config_dict()

    def after_a_step(optimizer, *args):
        updates.append({"lr": [float(group["lr"]) for group in optimizer.param_groups], "samples": True, "loss": 0})
        if trainer.global_step == request["save_at"]:
            named = module.model.named_parameters()
            torch.save({n: {"weight": p.data, **optimizer.state[p]} for n, p in named}, f"{request['save']}.state")
        if trainer.global_step >= request["save_at"]:
            trainer.callbacks["checkpointer"].enabled = trainer.global_step == request["save_at"]

    module.optim.register_step_post_hook(after_a_step)
    trainer.fit()
