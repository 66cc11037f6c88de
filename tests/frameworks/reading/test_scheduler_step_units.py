"""What a tick is follows from a checkpoint's counters: the same class is stepped by update, by epoch or by sample."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.optim import lr_scheduler

import lrshim
from support.automodel import BY_UPDATES, SteppedByOne, automodel
from support.checkpoints import source_rates, watch
from support.commands import as_json, finding_codes, refusal
from support.megatron import saved
from support.runs import exported, stock
from support.schedules import MEGATRON, assert_same_rates, rates_of

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.xdist_group("ticks")]

COSINE = (lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, T_max=10), 10, 10)
STEPS = (lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [4]), 50, 6)


def fit(folder, make, per_epoch, epochs, interval="epoch", every=None, frequency=1):
    """Lightning's own loop, which saves after each epoch, or every so many updates."""
    import lightning

    used = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=1e-3)
            watch(optimizer, used)
            return [optimizer], [{"scheduler": make(optimizer), "interval": interval, "frequency": frequency}]

    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=every)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=[saver], **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(per_epoch, 2)))
    return used


@pytest.mark.parametrize(
    ("job", "every", "steps"), [(COSINE, None, [10, 40, 90]), (COSINE, 5, [15, 40, 45]), (STEPS, None, [150, 200])]
)
def test_lightning_by_epochs(job, every, steps, tmp_path):
    used = fit(tmp_path, *job, every=every)
    for step in steps:
        path = tmp_path / f"step={step}.ckpt"
        state = lrshim.read(path)
        assert state.step == step and state == lrshim.read(path, steps_per_epoch=job[1])
        assert_same_rates(rates_of(state, len(used) - step), used[step:])
    assert "its loop's counters" in refusal("inspect", path, "--steps-per-epoch", 3)


def test_lightning_by_updates_needs_no_epoch_and_is_not_misled_by_one(tmp_path):
    used = fit(tmp_path, lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 30), 10, 3, "step")
    for facts in ({}, {"steps_per_epoch": 10}):
        assert_same_rates(rates_of(lrshim.read(tmp_path / "step=10.ckpt", **facts), 20), used[10:])


def test_lightning_at_every_second_update(tmp_path):
    used = fit(tmp_path, lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 30), 8, 6, "step", frequency=2)
    assert "--steps-per-epoch" in refusal("inspect", tmp_path / "step=24.ckpt")
    assert_same_rates(rates_of(lrshim.read(tmp_path / "step=24.ckpt", steps_per_epoch=2), 24), used[24:])
    assert lrshim.read(tmp_path, steps_per_epoch=2).step == len(used)


def test_a_loop_that_steps_by_epochs_cannot_take_a_curve_by_updates(tmp_path):
    fit(tmp_path, *COSINE)
    command = ["convert", saved().folder, "--to", "transformers", "--into", tmp_path / "step=40.ckpt"]
    assert "epoch" in refusal(*command, "-o", tmp_path / "out.ckpt")


@pytest.mark.parametrize("counters", [{"epoch": 4}, {"epoch": 3}, {"global_step": 40}, {"with_optimizer": True}])
def test_a_script_that_steps_by_epochs(counters, tmp_path):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler, used = COSINE[0](optimizer), watch(optimizer, [])
    for epoch in range(10):
        if epoch == 4:
            beside = {"optimizer": optimizer.state_dict()} if "with_optimizer" in counters else counters
            torch.save({"scheduler": scheduler.state_dict(), **beside}, tmp_path / "run.pt")
        for _ in range(10):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        scheduler.step()
    assert "--steps-per-epoch" in refusal("inspect", tmp_path / "run.pt")
    state = lrshim.read(tmp_path / "run.pt", steps_per_epoch=10)
    assert_same_rates(rates_of(state, 60), used[40:])
    assert_same_rates(rates_of(lrshim.State.from_json(state.to_json()), 60), used[40:])


def test_a_bare_state_has_no_counters_to_show_its_tick():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1e-3)
    scheduler, by_epoch = COSINE[0](optimizer), []
    for epoch in range(10):
        if epoch == 4:
            state = dict(scheduler.state_dict())
        by_epoch += [scheduler.get_last_lr()] * 10
        optimizer.step()
        scheduler.step()
    assert_same_rates(rates_of(lrshim.read(state, steps_per_epoch=10, step=40), 60), by_epoch[40:])
    for facts in ({}, {"steps_per_epoch": 10}):
        assert "--steps-per-epoch and --step" in " ".join(lrshim.read(state, **facts).notes)
    # The epoch alone does not show whether the file was saved before the scheduler's step or after it.
    assert "just after" in " ".join(lrshim.read({"scheduler": state, "epoch": 4}, steps_per_epoch=10).notes)
    micro_batches = {"scheduler": state, "global_step": 160}
    with pytest.raises(lrshim.LrshimError, match="as --step"):
        lrshim.read(micro_batches, steps_per_epoch=10)
    assert_same_rates(rates_of(lrshim.read(micro_batches, steps_per_epoch=10, step=40), 60), by_epoch[40:])


@pytest.mark.parametrize("options", [{}, {"lr_mult": 0.5}])
def test_automodel_as_a_source(options, tmp_path):
    run, holder = automodel(BY_UPDATES, **options)
    run.take(40)
    dcp.save(holder.state_dict(), checkpoint_id=tmp_path / "epoch_0_step_39/optim", no_dist=True)
    expected = run.take(60)
    for facts in ({}, {"batch_size": 8}):
        state = lrshim.read(tmp_path / "epoch_0_step_39", **facts)
        assert state.step == 40
        assert_same_rates(rates_of(state, 60, groups=2), expected)
    out = lrshim.convert(state, "megatron", groups=2)
    assert_same_rates(exported(out).take(60), expected)
    assert finding_codes(tmp_path / "epoch_0_step_39") == []


def test_automodel_as_a_target(tmp_path):
    run, holder = automodel(BY_UPDATES)
    run.take(40)
    dcp.save(holder.state_dict(), checkpoint_id=tmp_path / "run/optim", no_dist=True)
    out = as_json("convert", saved().folder, "--to", "megatron", "--into", tmp_path / "run", "-o", tmp_path / "out")
    run, holder = automodel({name: out["settings"][name] for name in BY_UPDATES})
    state = holder.state_dict()
    dcp.load(state, checkpoint_id=tmp_path / "out/optim", no_dist=True)
    holder.load_state_dict(state)
    assert_same_rates(run.take(14), source_rates())
    # Adam has still counted 40, and a distributed checkpoint keeps no note of the export.
    assert "--step" in refusal("inspect", tmp_path / "out", "--batch-size", 2)
    assert_same_rates(rates_of(lrshim.read(tmp_path / "out", step=10), 14, groups=2), source_rates())


def test_megatrons_own_class_stepped_by_one_as_verl_does(tmp_path):
    run, folder = SteppedByOne(stock(MEGATRON), BY_UPDATES), tmp_path / "global_step_40/actor/optimizer/dist_ckpt"
    run.take(40)
    dcp.save({"moments": torch.zeros(2)}, checkpoint_id=folder, no_dist=True)
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist", "common_backend": "torch"}')
    groups = [{**group, "params": [], "step": 40} for group in run.optimizer.param_groups]
    held = {"optimizer": {"optimizer": {"param_groups": groups}}, "lr_scheduler": run.scheduler.state_dict()}
    torch.save(held, folder / "common.pt")
    expected = run.take(60)
    for path in (tmp_path / "global_step_40", folder):
        assert_same_rates(rates_of(lrshim.read(path, batch_size=32), 60, groups=2), expected)
