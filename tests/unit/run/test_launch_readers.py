"""Each launcher's config, processes and checkpoint. The learning rates were recorded from the frameworks' own code."""

import json
import shlex

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from click.testing import CliRunner

import lrshim
from lrshim.cli import main
from lrshim.run.config import Config
from lrshim.run.given import Given
from support.commands import as_json, finding_codes, refusal
from support.runs import assert_same_rates, rates_of
from tools.record_trainers import PEAK, PER_EPOCH, RECORDED, TOTAL

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RUNS, DONE = json.loads(RECORDED.read_text()), 5
FLAGS = "--learning_rate 2e-5 --max_steps 400 --warmup_steps 40 --lr_scheduler_type cosine"
TITAN = "torchrun --nproc_per_node 2 -m torchtitan.train --job.config_file job.toml"
SFT = "torchrun --nproc_per_node 2 -m verl.trainer.fsdp_sft_trainer"
PPO = (
    "python3 -m verl.trainer.main_ppo actor_rollout_ref.actor.optim.lr=1e-3 "
    "actor_rollout_ref.actor.optim.lr_warmup_steps=12 trainer.default_local_dir=run trainer.n_gpus_per_node=2"
)


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def written(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return written


def toml(**sections):
    return "".join(
        f"[{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in own.items())
        for name, own in sections.items()
    )


def codes(checkpoint, command):
    result = CliRunner().invoke(
        main, ["check", checkpoint, "--json", "--", *shlex.split(command)], catch_exceptions=False
    )
    assert result.exit_code in (0, 1), result.output
    return [finding["code"] for finding in json.loads(result.stdout)["findings"]]


def assert_goes_on(source, run, **facts):
    state = lrshim.read(source, **facts)
    assert state.step == DONE
    assert_same_rates(rates_of(state, TOTAL - DONE, groups=2), run["rates"][DONE:], PEAK)


# torchtitan


def titan(run, write, step=DONE, **checkpoint):
    state = {"weight": torch.zeros(2), "lr_scheduler": run["state"], "train_state": {"step": step}}
    dcp.save(state, checkpoint_id=f"outputs/checkpoint/step-{step}", no_dist=True)
    sections = {"optimizer": {"lr": PEAK}, "lr_scheduler": run["settings"], "training": {"steps": TOTAL}}
    write("job.toml", toml(**sections, checkpoint={"enable": True, **checkpoint}))
    return f"outputs/checkpoint/step-{step}"


@pytest.mark.parametrize("run", RUNS["titan_toml"], ids=lambda run: run["release"])
def test_a_torchtitan_checkpoint_with_a_whole_lambda_lr(run, write):
    folder = titan(run, write)
    assert_goes_on("outputs", run, config="job.toml")
    assert_goes_on(folder, run, config=write("a.sh", TITAN))
    settings = {**run["settings"], "total_steps": TOTAL}
    assert_goes_on(folder, run, scheduler="torchtitan.LRSchedulersContainer", settings=settings)
    assert "torchtitan" in (asked := refusal("inspect", folder)) and "--config" in asked


@pytest.mark.parametrize("flag", ["--job.config_file ", "--job.config-file ", "--job.config_file="])
def test_torchtitans_flags_override_its_file(flag, write):
    schedule = {"warmup_steps": 20, "decay_type": "cosine", "decay_ratio": 0.8, "min_lr_factor": 0.1}
    write("job.toml", toml(optimizer={"lr": 2e-4}, lr_scheduler=schedule, training={"steps": 1000}))
    script = write("a.sh", f"torchrun -m torchtitan.train {flag}job.toml --training.steps 100")
    assert as_json("inspect", "--config", script, "--step", 50)["next_lr"] == pytest.approx([1.4444e-4], rel=1e-4)


@pytest.mark.parametrize(
    ("flags", "found"),
    [
        ("", []),
        ("--checkpoint.exclude_from_loading lr_scheduler,optimizer", ["scheduler-skipped"]),
        ("--checkpoint.exclude-from-loading optimizer", ["state-skipped"]),
        ("--checkpoint.exclude_from_loading dataloader", ["state-skipped"]),
        ("--checkpoint.no-enable", ["scheduler-skipped"]),
        ("--checkpoint.load_step 0", ["scheduler-skipped", "other-checkpoint"]),
        ("--checkpoint.initial_load_path outputs/checkpoint/step-0", []),
        ("--job.dump_folder new --checkpoint.initial_load_path outputs/checkpoint/step-5", ["scheduler-skipped"]),
        (
            "--job.dump_folder new --checkpoint.initial_load_path outputs/checkpoint/step-5 "
            "--checkpoint.no_initial_load_model_only",
            [],
        ),
        ("--optimizer.lr 3e-3", ["setting-ignored"]),
        ("--lr-scheduler.warmup-steps 9", ["saved-rate"]),
    ],
)
def test_what_a_torchtitan_launch_loads(flags, found, write):
    folder = titan(RUNS["titan_toml"][1], write)
    write("outputs/checkpoint/step-0/weights", "")
    assert codes(folder, f"{TITAN} {flags}") == found


def test_torchtitans_exclusions_in_its_file(write):
    folder = titan(RUNS["titan_toml"][0], write, exclude_from_loading=["lr_scheduler", "optimizer"])
    assert finding_codes(folder, "--config", "job.toml") == ["scheduler-skipped"]


def test_a_torchtitan_scheduler_that_was_restarted(write):
    assert codes(titan(RUNS["titan_toml"][1], write, step=30), TITAN) == ["position-behind"]


# verl


def save_verl(write, run, below=""):
    for rank in range(2):
        path = write(f"run/global_step_{DONE}/{below}extra_state_world_size_2_rank_{rank}.pt", "")
        torch.save({"lr_scheduler": run["state"], "rng": {}}, path)
    write("run/latest_checkpointed_iteration.txt", str(DONE))


@pytest.mark.parametrize("run", RUNS["verl_sft"])
def test_verls_sft_command(run, write):
    save_verl(write, run)
    script = write("a.sh", " ".join([SFT, *(f"{key}={value}" for key, value in run["overrides"].items())]))
    assert "--steps-per-epoch" in refusal("inspect", "run", "--config", script)
    assert_goes_on("run", run, config=script, steps_per_epoch=PER_EPOCH)


def test_verls_sft_config(write):
    save_verl(write, run := RUNS["verl_sft"][1])
    optim = {"lr": PEAK, "warmup_steps_ratio": 0.2, "lr_scheduler": "wsd"}
    config = write("sft.yaml", yaml.safe_dump({"optim": optim, "trainer": {"total_epochs": 4}}))
    assert_goes_on("run", run, config=config, steps_per_epoch=PER_EPOCH)
    assert_goes_on("run", run, config=config, until=TOTAL)


@pytest.mark.parametrize(
    ("overrides", "found"),
    [
        ("", []),
        ("trainer.n_gpus_per_node=4", ["load-fails"]),
        ("trainer.nnodes=2", ["load-fails"]),
        ("trainer.nnodes=2 trainer.n_gpus_per_node=1", []),
        ("trainer.resume_mode=disable", ["scheduler-skipped"]),
        ("actor_rollout_ref.actor.checkpoint.load_contents=[model,optimizer]", ["scheduler-skipped"]),
        ("actor_rollout_ref.actor.checkpoint.load_contents=[model,extra]", ["state-skipped"]),
        ("trainer.default_local_dir=other", ["other-checkpoint"]),
        ("trainer.default_local_dir=other trainer.resume_mode=resume_path trainer.resume_from_path=run", []),
        ("trainer.default_local_dir=other trainer.resume_from_path=run", ["other-checkpoint"]),
        ("'trainer.default_local_dir=${trainer.project_name}' trainer.project_name=other", ["other-checkpoint"]),
    ],
)
def test_what_a_verl_launch_loads(overrides, found, write):
    save_verl(write, RUNS["verl"][2], "actor/")
    write("other/file", "")
    for checkpoint in ("run", "run/global_step_5", "run/global_step_5/actor"):
        assert codes(checkpoint, f"{PPO} {overrides}") == found


def test_verl_with_several_optimizer_steps_for_one_of_the_scheduler(write):
    save_verl(write, run := RUNS["verl"][2], "actor/")
    groups = zip(run["state"]["base_lrs"], run["rates"][DONE], strict=True)
    optimizer = torch.optim.AdamW([{"params": [torch.ones(2)], "initial_lr": a, "lr": b} for a, b in groups])
    for _ in range(4 * DONE):
        for group in optimizer.param_groups:
            group["params"][0].grad = torch.ones(2)
        optimizer.step()
    for rank in range(2):
        torch.save(optimizer.state_dict(), f"run/global_step_5/actor/optim_world_size_2_rank_{rank}.pt")
    assert codes("run", PPO) == []
    assert codes("run", f"{PPO} trainer.n_gpus_per_node=4") == ["load-fails"]
    assert "--steps-per-epoch" in refusal("inspect", "run", "--config", write("a.sh", PPO))


def test_verls_last_rank_is_missing(write, tmp_path):
    save_verl(write, RUNS["verl"][2], "actor/")
    (tmp_path / "run/global_step_5/actor/extra_state_world_size_2_rank_1.pt").unlink()
    assert "rank_1.pt: This rank's file is missing" in refusal("inspect", "run")


# Configs


@pytest.mark.parametrize(
    "words", ["--config a.yaml", "-c a.yaml", "--cfg a.yaml", "--train_config=a.yaml", "--conf_dir . a.yaml", "a.yaml"]
)
def test_a_config_that_a_command_names_is_read(words, write):
    write("a.yaml", "lr_scheduler_type: constant")
    script = write("a.sh", f"python train.py {words} --output_dir out --learning_rate 2e-5 --max_steps 400")
    assert as_json("inspect", script, "--step", 200)["next_lr"] == [2e-5]


@pytest.mark.parametrize(
    ("command", "named", "answer"),
    [
        (f"python train.py --config $CFG {FLAGS}", "--env CFG=", "config"),
        (f"python train.py --config small {FLAGS}", "small", "config"),
        (f"python train.py configs/small.py {FLAGS}", "configs/small.py", "configs/small.py"),
        (f"python train.py @flags.txt {FLAGS}", "flags.txt", "@flags.txt"),
        (f"python train.py --setup a.yaml {FLAGS}", "a.yaml", "setup"),
        (f"python train.py --setup absent.yaml {FLAGS}", "absent.yaml", "setup"),
        (f"python train.py --config_path absent.json {FLAGS}", "absent.json", "config_path"),
        (f"python train.py --config derived.yaml {FLAGS}", "base.yaml", "_base_"),
        (f"python -m train $CFG {FLAGS}", "--env CFG=", None),
        ("llamafactory-cli train $CFG learning_rate=2e-5 max_steps=400", "--env CFG=", None),
        (f"{TITAN} --training.steps 100 --optimizer.lr 1e-3", "job.toml", None),
        (
            "torchrun -m torchtitan.train --module llama3 --config big --training.steps 100 --optimizer.lr 1e-3",
            "Python function",
            None,
        ),
        (f"{PPO} --config-name mine", "mine", None),
        (PPO.replace("verl.trainer.main_ppo", "recipe.dapo.main_dapo"), "main_dapo", None),
    ],
)
def test_defaults_never_stand_in_for_an_unread_config(command, named, answer, write):
    write("a.yaml", "warmup_steps: 9")
    write("derived.yaml", "_base_: base.yaml")
    script = write("a.sh", command)
    assert named in refusal("inspect", "--config", script, "--step", 40)
    if answer:
        assert as_json("inspect", "--config", script, "--step", 40, "--ignore", answer)["next_lr"] == [2e-5]


def test_files_about_other_things_raise_no_question(write):
    write("tasks.yaml", "names: [a, b]")
    others = "--train_file absent.json --fsdp_config absent.yaml --config_name gpt2 --tasks tasks.yaml"
    assert as_json("inspect", write("a.sh", f"python train.py {others} {FLAGS}"), "--step", 40)["next_lr"] == [2e-5]


# Processes and loads


def fact(name, script, **facts):
    """A fact of the next launch; for one that is unknown, the flag that lrshim asks for."""
    found = Config.at(script, Given.of(facts)).facts({}, {"label": "the checkpoint"}).get(name)
    return found and (found.value if found.is_known else found.value.fact)


@pytest.mark.parametrize(
    "flags",
    ["", "--nproc_per_node 4", "--nproc-per-node=2 --nnodes=3", "--standalone --nproc_per_node 2", "--nnodes 2:2"],
)
@pytest.mark.parametrize("runner", ["torchrun", "python -m torch.distributed.run", "srun -n 7 torchrun"])
def test_torchruns_count_is_that_of_its_own_parser(runner, flags, write):
    from torch.distributed import run

    config = run.config_from_args(run.parse_args([*flags.split(), "train.py"]))[0]
    assert (
        fact("ranks", write("a.sh", f"{runner} {flags} train.py {FLAGS}")) == config.max_nodes * config.nproc_per_node
    )


JOB = "#!/bin/bash\n#SBATCH -N 2\n#SBATCH --ntasks-per-node=4  # one for each GPU\n"


@pytest.mark.parametrize(
    ("command", "count"),
    [
        ("python train.py @", 1),
        ("CUDA_VISIBLE_DEVICES=0 nohup python3 -u -m train @", 1),
        ("CUDA_VISIBLE_DEVICES=0,1 conda run -n deepspeed python train.py @", 1),
        ("env WORLD_SIZE=4 python train.py @", 4),
        ("torchrun --nproc_per_node 2 --no-python python train.py @", 2),
        ("WORLD_SIZE=4 RANK=0 python train.py @", 4),
        ("python train.py --num_gpus 8 @", None),
        ("bash absent.sh @", None),
        ("jsrun -r 6 python train.py @", None),
        (JOB + "python train.py @", 1),
        (JOB + "srun python train.py @", 8),
        (JOB + "srun --label conda run -n env python train.py @", 8),
        (JOB + "srun bash -c 'python train.py @'", 8),
        (JOB + "srun -n3 python train.py @", 3),
        (JOB + "srun --ntasks-per-node 1 python train.py @", 2),
        (JOB + "srun torchrun --nnodes $SLURM_NNODES --nproc_per_node 3 train.py @", 6),
        ("cat > job.sh <<E\n" + JOB + "srun python train.py @\nE\nsbatch -N 3 job.sh", 12),
        ("echo\n#SBATCH -n 4\nsrun python train.py @", None),
        ("#SBATCH -N 2-4\nsrun python train.py @", None),
        ("srun -n $N python train.py @", "to_processes"),
        ("mpirun --mca btl tcp -x PATH -np 6 python train.py @", 6),
        ("mpirun python train.py @", None),
        ("deepspeed --num_gpus 4 train.py @", 4),
        ("deepspeed --num_gpus 4 --num_nodes 2 --hostfile hosts train.py @", 8),
        ("deepspeed --num_gpus 4 --hostfile hosts train.py @", None),
        ("CUDA_VISIBLE_DEVICES=0,1,2 deepspeed train.py @", 3),
        ("deepspeed train.py @", None),
        ("accelerate launch --num_processes 4 train.py @", 4),
        ("python -m accelerate.commands.launch --num_processes 4 train.py @", 4),
        ("accelerate launch --config_file many.yaml train.py @", 8),
        ("accelerate launch --config_file one.yaml --num_processes 4 train.py @", 1),
        ("accelerate launch --config_file absent.yaml train.py @", "to_processes"),
        ("accelerate launch train.py @", None),
        ("torchrun --nproc_per_node gpu train.py @", "to_processes"),
        ("CUDA_VISIBLE_DEVICES=0,1 torchrun --nproc_per_node auto train.py @", 2),
        ("torchrun --nproc_per_node 2 --nnodes 1:4 train.py @", "to_processes"),
        ("torchrun --nproc_per_node 2 $MORE_ARGS train.py @", "to_processes"),
        ("llamafactory-cli train @", None),
        ("CUDA_VISIBLE_DEVICES=0,1 llamafactory-cli train @", 2),
        ("NPROC_PER_NODE=4 NNODES=2 srun -n 2 llamafactory-cli train @", 8),
        ("NPROC_PER_NODE=4 swift sft @", 4),
        ("swift sft @", None),
        ("axolotl train axolotl.yaml", None),
        ("axolotl train axolotl.yaml --num-processes 2", 2),
        ("axolotl train axolotl.yaml --launcher torchrun -- --nproc_per_node=2 --nnodes=2", 4),
        ("python -m axolotl.cli.train axolotl.yaml", 1),
        ("python deepy.py train.py -d . neox.yml", 8),
    ],
)
def test_the_processes_that_a_launch_starts(command, count, write):
    write("many.yaml", "distributed_type: MULTI_GPU\nnum_processes: 8")
    write("one.yaml", "distributed_type: 'NO'\nnum_processes: 8")
    write("axolotl.yaml", "base_model: m\nlearning_rate: 2e-5\nmax_steps: 400")
    write("neox.yml", "optimizer: {params: {lr: 6e-4}}\ntrain_iters: 100\nnum_gpus: 4\nnum_nodes: 2")
    assert fact("ranks", write("a.sh", command.replace("@", FLAGS))) == count


def test_the_environment_can_give_the_count(write):
    assert fact("ranks", write("a.sh", f"swift sft {FLAGS}"), env={"NPROC_PER_NODE": 4}) == 4
    assert fact("ranks", write("a.sh", f"{JOB}srun python train.py {FLAGS}"), env={"SLURM_JOB_NUM_NODES": 5}) == 20


FACTORY = {"model_name_or_path": "m", "stage": "sft", "learning_rate": 2e-5, "output_dir": "out"}
AXOLOTL = {"base_model": "m", "learning_rate": 2e-5, "output_dir": "out"}
AUTOMODEL = {"step_scheduler": {"global_batch_size": 8}, "optimizer": {"lr": 1e-3}}
OLMO = {"train_module": {"optim": {"lr": 1e-3}}}


@pytest.mark.parametrize(
    ("config", "path"),
    [
        (FACTORY, "out"),
        ({**FACTORY, "overwrite_output_dir": True}, None),
        ({**FACTORY, "overwrite_output_dir": True, "resume_from_checkpoint": "old"}, "old"),
        (AXOLOTL, None),
        ({**AXOLOTL, "auto_resume_from_checkpoints": True}, "out"),
        ({**AXOLOTL, "auto_resume_from_checkpoints": True, "resume_from_checkpoint": "old"}, "old"),
        ({"train_type": "full", "lr": 1e-5, "train_iters": 9, "mcore_model": "old"}, "old"),
        (AUTOMODEL, "checkpoints"),
        ({**AUTOMODEL, "checkpoint": {"checkpoint_dir": "out", "restore_from": "LATEST"}}, "out"),
        ({**AUTOMODEL, "checkpoint": {"checkpoint_dir": "out", "restore_from": "epoch_0"}}, "out/epoch_0"),
        ({**OLMO, "trainer": {"save_folder": "out", "load_path": "old"}}, "old"),
        ({**OLMO, "trainer": {"save_folder": "running", "load_path": "old"}}, "running"),
        ({"optimizer": {"params": {"lr": 6e-4}}, "train_iters": 100, "load": "old"}, "old"),
    ],
)
def test_the_checkpoint_that_a_config_loads(config, path, write):
    write("old/file", "")
    write("running/step5/file", "")
    load = fact("load", write("a.yaml", yaml.safe_dump(config)))
    assert (load.is_set, load.path) == (bool(path), path)
