"""Checkpoints made by the real distributed frameworks, converted, and loaded by them again."""

import shutil

import pytest
import torch

import lrshim
from support.checkpoints import save_megatron, source_rates
from support.commands import as_json, finding_codes, refusal, run_program
from support.megatron import damage
from support.schedules import assert_same_rates, in_groups, lengths, rates_of


def job(factory, name, processes=1):
    folder = factory.mktemp(name)
    save_megatron(folder / "source")
    return folder, run_program(f"{name}_job", folder, processes)


@pytest.mark.xdist_group("accelerate")
class TestAccelerate:
    @pytest.fixture(scope="class")
    @classmethod
    def done(cls, tmp_path_factory):
        return job(tmp_path_factory, "accelerate", processes=2)

    def test_as_a_source_with_its_process_factor_worked_out(self, done):
        folder, report = done
        facts = {"scheduler": "transformers.linear", "settings": lengths(4, 40)}
        state = lrshim.read(folder / "saved", **facts)
        assert (state.step, state.processes) == (6, 2)
        assert_same_rates(rates_of(state, 14), report["original"][6:])
        assert lrshim.read(folder / "stepped-once", **facts).processes == 1

    def test_as_a_target(self, done):
        assert_same_rates(done[1]["resumed"], source_rates())

    def test_a_curve_that_is_resumed_before_it_is_prepared(self, done):
        assert len(done[1]["carried"]) > 20
        for rates in done[1]["carried"].values():
            assert_same_rates(rates, source_rates())

    def test_a_requeue_that_ticks_more_often(self, done):
        assert_same_rates(done[1]["requeued"], source_rates(16))

    def test_check(self, done):
        facts = ["--scheduler", "transformers.linear", "--set", "num_warmup_steps=4", "--set", "num_training_steps=40"]
        assert finding_codes(done[0] / "saved", *facts, "--until", 20) == []
        assert finding_codes(done[0] / "saved", *facts, "--until", 40) == ["ends-early"]

    @pytest.mark.parametrize("name", ["own-batches", "split-batches"])
    def test_trainers_batch_is_the_samples_that_its_ranks_saw(self, done, name):
        folder, report = done
        assert lrshim.read(folder / name).batch_size == report[name]

    def test_the_factor_is_asked_for_where_the_optimizer_does_not_show_it(self, done, tmp_path):
        for name in ("scheduler.bin", "random_states_0.pkl", "random_states_1.pkl"):
            (tmp_path / name).write_bytes((done[0] / "saved" / name).read_bytes())
        with pytest.raises(lrshim.MissingFactError, match="--processes"):
            lrshim.read(tmp_path, scheduler="transformers.linear", settings=lengths(4, 40))


@pytest.mark.xdist_group("deepspeed")
class TestDeepSpeed:
    @pytest.fixture(scope="class")
    @classmethod
    def done(cls, tmp_path_factory):
        return job(tmp_path_factory, "deepspeed")

    @pytest.mark.parametrize("stage", range(4))
    def test_as_a_source_and_as_a_target(self, done, stage):
        folder, report = done
        assert_same_rates(rates_of(lrshim.read(folder / f"zero{stage}"), 14), report[f"original {stage}"][6:])
        assert_same_rates(report[f"resumed {stage}"], source_rates())
        assert finding_codes(folder / f"zero{stage}") == finding_codes(folder / f"converted{stage}") == []

    def test_a_universal_checkpoint(self, done):
        folder, report = done
        assert_same_rates(rates_of(lrshim.read(folder / "universal"), 14), report["original 1"][6:])
        assert_same_rates(report["universal, resumed"], source_rates())

    def test_the_adapter_inside_the_engine(self, done):
        report = done[1]
        assert_same_rates(report["adapter"], report["original 1"])
        assert_same_rates(report["adapter carrying"], source_rates())
        assert_same_rates(report["adapter reloaded"], source_rates(16))
        assert_same_rates(report["carried"], source_rates())

    def test_under_trainer(self, done):
        folder, report = done
        assert_same_rates(rates_of(lrshim.read(folder / "trainer/checkpoint-10"), 10), report["under trainer"][10:])
        assert_same_rates(in_groups(report["under trainer, resumed"], 2), source_rates())
        assert_same_rates(in_groups(report["engine's, resumed"], 2), source_rates())
        (folder / "ds.json").write_text('{"train_batch_size": 8}')
        assert (
            finding_codes(folder / "trainer/checkpoint-10", "--config", folder / "ds.json", "--to-processes", 1) == []
        )
        assert finding_codes(folder / "zero1", "--config", folder / "ds.json") == ["scheduler-skipped"]

    def test_new_betas_are_ignored(self, done):
        folder, report = done
        assert report["betas"] == [[[0.9, 0.999]] * 2]
        assert finding_codes(folder / "zero1", "--config", folder / "betas.json") == ["setting-ignored"]

    def test_a_trainer_checkpoint_in_which_neither_saved_the_scheduler(self, done, tmp_path):
        copy = shutil.copytree(done[0] / "trainer/checkpoint-10", tmp_path / "checkpoint-10")
        (copy / "scheduler.pt").unlink(missing_ok=True)
        damage(copy / "global_step10/mp_rank_00_model_states.pt", (), lr_scheduler=None)
        assert finding_codes(copy) == ["scheduler-skipped"]

    def test_groups_whose_peak_is_not_the_configs(self, done):
        folder, report = done
        with pytest.raises(lrshim.MissingFactError, match=r"--lr.*0\.0005,0\.0001"):
            lrshim.read(folder / "own-rates")
        assert_same_rates(rates_of(lrshim.read(folder / "own-rates", lr=[5e-4, 1e-4]), 14), report["own rates"][6:])

    def test_its_config_wins_over_trainers_arguments(self, done):
        folder, report = done
        checkpoint = folder / "overridden/checkpoint-10"
        assert as_json("inspect", checkpoint)["scheduler"] == "deepspeed.WarmupLR"
        assert_same_rates(rates_of(lrshim.read(checkpoint), 10), report["overridden"][10:])
        assert finding_codes(checkpoint) == ["config-overrides"]

    def test_a_missing_or_disagreeing_rank(self, done, tmp_path):
        tag, saved = tmp_path / "global_step6", done[0] / "zero1/global_step6"
        tag.mkdir()
        model = torch.load(saved / "mp_rank_00_model_states.pt", weights_only=False)
        shard = torch.load(saved / "zero_pp_rank_0_mp_rank_00_optim_states.pt", weights_only=False)
        torch.save({**model, "dp_world_size": 2}, tag / "mp_rank_00_model_states.pt")
        torch.save(shard, tag / "zero_pp_rank_0_mp_rank_00_optim_states.pt")
        assert "zero_pp_rank_1_mp_rank_00_optim_states.pt: This rank's file is missing" in refusal("inspect", tmp_path)
        shard["optimizer_state_dict"]["base_optimizer_state"]["param_groups"][0]["lr"] = 0.5
        torch.save(shard, tag / "zero_pp_rank_1_mp_rank_00_optim_states.pt")
        assert "ranks disagree" in refusal("inspect", tmp_path)
