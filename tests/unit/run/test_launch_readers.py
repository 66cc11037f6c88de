"""The configs that a launch names, the processes that it starts and the checkpoint that it loads."""

import pytest
import yaml

from support.commands import as_json, refusal
from support.launches import FLAGS, PPO, TITAN, fact, toml


@pytest.mark.parametrize("flag", ["--job.config_file ", "--job.config-file ", "--job.config_file="])
def test_torchtitans_flags_override_its_file(flag, write):
    schedule = {"warmup_steps": 20, "decay_type": "cosine", "decay_ratio": 0.8, "min_lr_factor": 0.1}
    write("job.toml", toml(optimizer={"lr": 2e-4}, lr_scheduler=schedule, training={"steps": 1000}))
    script = write("a.sh", f"torchrun -m torchtitan.train {flag}job.toml --training.steps 100")
    assert as_json("inspect", "--config", script, "--step", 50)["next_lr"] == pytest.approx([1.4444e-4], rel=1e-4)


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
