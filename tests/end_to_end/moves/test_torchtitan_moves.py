"""A run moves to and from torchtitan, and the real loop goes on with the same losses."""

import json
import shutil

import pytest

import lrshim
from support import architectures, moves, trainers
from support.architectures import CONFIGS, convert, resume_in_megatron, resume_in_trainer
from support.commands import as_json, finding_codes, lrshim_cli, refusal, sets
from support.megatron_moves import FLAT
from support.moves import AT
from support.schedules import assert_same_rates
from support.trainers import resume_in_titan, saved_by_titan

pytestmark = pytest.mark.xdist_group("megatron")
NO_BIAS = {"attention_bias": False, "mlp_bias": False}
SETTINGS, JOB = "lrshim-torchtitan-config.json", "torchtitan-job.json"
#: What torchtitan 0.2's own model is in `old_titan_loop`, whose config names only a flavor.
OLD_MODEL = {**CONFIGS["llama3"], "hidden_size": 32, "intermediate_size": 88, "rms_norm_eps": 1e-5, "rope_theta": 500}
OLD_MODEL |= {"tie_word_embeddings": False, "rope_scaling": {**OLD_MODEL["rope_scaling"], "factor": 8.0}}


def assert_same_tensors(a, b, **options):
    difference = lrshim.diff(a, b, tensors=True, **options)
    assert difference.first_tensor is None and difference.tensors.equal > 30


def job_of(source):
    return ["--config", source.weights / "job.json"]


def changed_job(path, tmp_path, change):
    job = json.loads(path.read_text())
    change(job)
    (tmp_path / "changed.json").write_text(json.dumps(job))
    return tmp_path / "changed.json"


def folder_with(config, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_from_trainer_to_torchtitan_and_back(tmp_path):
    """The model has tied weights, grouped queries, a head size of its own and a scaled rope."""
    source, there = architectures.in_trainer("llama3"), tmp_path / "there"
    convert(source.folder, "torchtitan", there)
    assert_same_tensors(source.folder, there)
    assert as_json("inspect", there)["step"] == AT
    assert finding_codes(there) == finding_codes(there, "--config", there / SETTINGS) == []
    source.assert_goes_on(resume_in_titan(there, save_at=9, micro_batch=4))

    # What torchtitan has saved there moves on, and no flag has to say what the run is.
    convert(there / "checkpoint/step-9", "transformers", tmp_path / "back")
    configs = (json.loads((folder / "config.json").read_text()) for folder in (source.folder, tmp_path / "back"))
    assert next(configs) == next(configs)
    resumed = resume_in_trainer(tmp_path / "back")
    assert resumed.of("loss") == pytest.approx(source.unbroken.of("loss", 9), abs=1e-5)
    assert_same_rates(resumed.rates(), source.unbroken.rates(9))

    # A job that is started again loads its data loader's state, and so needs no first step.
    shutil.rmtree(there / "checkpoint/step-14")
    again = resume_in_titan(there, start=0)
    assert again.of("loss") == pytest.approx(source.unbroken.of("loss", 9), abs=1e-5)

    # A new plan is a whole folder again, whose recipe has that plan.
    as_json("replan", there / "checkpoint/step-9", "--end", 16, "--decay", "linear", "-o", tmp_path / "longer")
    planned, longer = lrshim.read(tmp_path / "longer"), resume_in_titan(tmp_path / "longer", start=0)
    assert longer.of("loss")[:2] == pytest.approx(source.unbroken.of("loss", 9)[:2], abs=1e-5)
    assert_same_rates(longer.rates(), [[planned.lr(step)] * 2 for step in range(9, 16)])
    assert planned.lr(15) > 0


def test_from_megatron_to_torchtitan_on_two_ranks_and_back(tmp_path):
    source, there = architectures.in_megatron("llama3", FLAT), tmp_path / "there"
    convert(source.folder, "torchtitan", there)
    assert_same_tensors(there, source.folder)
    source.assert_goes_on(resume_in_titan(there, ranks=2, save_at=9, chunked_loss=True))
    convert(there / "checkpoint/step-9", "megatron", tmp_path / "back")
    resumed = resume_in_megatron(tmp_path / "back")
    assert resumed.of("loss") == pytest.approx(source.unbroken.of("loss", 9), abs=1e-5)


def test_a_run_of_torchtitans_own_goes_on_in_trainer_and_in_megatron(tmp_path):
    """It clips its gradients, decays its norms, and leaves its global batch to the number of ranks."""
    source = saved_by_titan(ranks=2)
    conversion = convert(source.folder, "transformers", tmp_path / "trainer", *job_of(source))
    assert conversion["requires"].items() >= {"batch_size": 12, "clipping": 1.0, "precision": "fp32"}.items()
    source.assert_goes_on(resume_in_trainer(tmp_path / "trainer"))
    convert(source.folder, "megatron", tmp_path / "megatron", *job_of(source))
    source.assert_goes_on(resume_in_megatron(tmp_path / "megatron"))
    assert_same_tensors(source.folder, tmp_path / "megatron", config=source.weights / "job.json")


@pytest.mark.parametrize("release", ["0.2.2", "0.3.0"])
def test_earlier_releases_are_sources(release, tmp_path):
    source = saved_by_titan(release)
    flags = [*job_of(source), "--batch-size", 12]
    if release == "0.2.2":
        assert "Give --model" in refusal(
            "convert", source.folder, "--to", "transformers", "-o", tmp_path / "no", *flags
        )
        flags += ["--model", folder_with(OLD_MODEL, tmp_path)]
    convert(source.folder, "transformers", tmp_path / "trainer", *flags)
    source.assert_goes_on(resume_in_trainer(tmp_path / "trainer"))
    convert(source.folder, "torchtitan", tmp_path / "latest", *flags)
    source.assert_goes_on(resume_in_titan(tmp_path / "latest"))


def test_a_stock_flavor_is_known_by_its_name(tmp_path):
    source, words = saved_by_titan("0.2.2", flavor="debugmodel", lr=1e-3, steps=AT + 2), ["--batch-size", 12]
    convert(source.folder, "transformers", tmp_path / "out", *job_of(source), *words)
    assert resume_in_trainer(tmp_path / "out").of("loss") == pytest.approx(source.unbroken.of("loss", AT), abs=1e-5)
    # torchtitan scales the rope of each flavor, also where the model's config.json does not.
    config = json.loads((tmp_path / "out/config.json").read_text()) | {"rope_scaling": None, "rope_theta": 5e5}
    job = changed_job(source.weights / "job.json", tmp_path, lambda job: job.pop("model"))
    words += ["--config", job, "--model", folder_with(config, tmp_path)]
    message = refusal("convert", source.folder, "--to", "transformers", "-o", tmp_path / "other", *words)
    assert "rope_scaling" in message and "--ignore flavor-differs" in message


@pytest.mark.parametrize(
    ("scheduler", "settings"),
    [
        ("transformers.linear", {"num_training_steps": 12}),
        (
            "transformers.wsd",
            {"num_training_steps": 12, "num_decay_steps": 5, "decay_type": "1-sqrt", "min_lr_ratio": 0.2},
        ),
    ],
)
def test_its_scheduler_follows_an_exported_curve(scheduler, settings):
    state = lrshim.read(None, scheduler=scheduler, settings={"num_warmup_steps": 3, **settings}, step=4, lr=2e-2)
    conversion = lrshim.convert(state, to="torchtitan")
    assert conversion.state_dict == {"last_epoch": 4}
    launch = conversion.launch
    run = trainers.titan(schedule=launch["optim"]["lr_scheduler"], steps=launch["training"]["steps"])
    assert_same_rates(run.rates(4), [[state.lr(step)] for step in range(4, 12)])


def test_a_warm_up_before_a_plateau_moves_by_one_step(tmp_path):
    launch = {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 10}
    source = moves.saved("trainer", config=CONFIGS["llama3"], launch=launch)
    convert(source.folder, "torchtitan", tmp_path / "out")
    assert finding_codes(tmp_path / "out", "--config", tmp_path / "out" / SETTINGS) == []
    source.assert_goes_on(resume_in_titan(tmp_path / "out"))
    # Without the plateau, the decay would start a step late.
    flags = ["--to", "torchtitan", "--scheduler", "transformers.cosine", "--step", 2, "--lr", 1e-3]
    flags += sets({"num_warmup_steps": 10, "num_training_steps": 50})
    message = lrshim_cli("convert", *flags, status=1).stderr
    assert "after the warm-up" in message and "--tolerance" in message and "--carry" not in message


def test_a_new_plan_in_torchtitan(tmp_path):
    source, out = saved_by_titan(ranks=2), tmp_path / "checkpoint" / f"step-{AT}"
    out.parent.mkdir()
    launch = as_json("replan", source.folder, *job_of(source), "--end", 20, "--decay", "linear", "-o", out)["launch"]
    planned = lrshim.read(out)
    schedule, (optimizer,) = launch["optim"]["lr_scheduler"], launch["optim"]["optimizer"]["optimizers"]
    own = {"schedule": schedule, "steps": launch["training"]["steps"], "lr": optimizer["lr"]}
    resumed = trainers.titan(save=tmp_path, save_at=100, **own)
    assert resumed.of("loss")[0] == pytest.approx(source.unbroken.of("loss")[AT], abs=1e-5)
    first = source.unbroken.rates()[AT][0]
    assert resumed.rates()[0] == [pytest.approx(first, abs=1e-14)] and len(resumed) == 20 - AT
    assert_same_rates(resumed.rates(), [[planned.lr(step)] for step in range(AT, 20)])


def test_half_precision(tmp_path):
    """torchtitan's parameters are the float32 master weights, and it has no fp16."""
    source = architectures.in_megatron("llama3", f"--bf16 {FLAT}")
    launch = convert(source.folder, "torchtitan", tmp_path / "bf16")["launch"]
    assert launch["training"]["mixed_precision_param"] == "bfloat16"
    assert_same_tensors(source.folder, tmp_path / "bf16")
    resumed = resume_in_titan(tmp_path / "bf16")
    assert source.gap(resumed) < 2e-2
    source = architectures.in_megatron("llama3", f"--fp16 --loss-scale 8 {FLAT}")
    words = ["convert", source.folder, "--to", "torchtitan", "-o", tmp_path / "fp16"]
    assert "--ignore precision-changed" in refusal(*words)
    assert as_json(*words, "--ignore", "precision-changed")["launch"]["training"] == launch["training"]


def test_the_moments_move_into_weights_that_another_tool_converted(tmp_path):
    source = saved_by_titan(ranks=2)
    convert(source.folder, "transformers", tmp_path / "whole", *job_of(source))
    shutil.copytree(
        tmp_path / "whole", tmp_path / "weights", ignore=shutil.ignore_patterns("*.pt", "lrshim*", ".*", "train*")
    )
    source.convert("transformers", tmp_path / "weights", tmp_path / "out", "--scheduler", "torchtitan", *job_of(source))
    assert_same_tensors(tmp_path / "whole", tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "named"),
    [("llama2", "has_qkv_bias"), ("mistral", "sliding_window"), ("qwen3", "has_qk_norm"), ("gpt2", "rotary")],
)
def test_a_model_that_its_llama_cannot_be(name, named, tmp_path):
    source = architectures.in_trainer(name)
    assert named in refusal("convert", source.folder, "--to", "torchtitan", "-o", tmp_path / "out")


def test_what_the_target_refuses(tmp_path):
    words = ["convert", architectures.in_trainer("llama3").folder, "--to", "torchtitan", "-o", tmp_path / "out"]
    assert "Resume on 0.4" in refusal(*words, "--to-version", "0.2.2")
    assert "Leave out --into" in refusal(*words, "--optimizer", "--into", saved_by_titan(ranks=2).folder)
    frozen = moves.saved("distributed", config=CONFIGS["llama2"] | NO_BIAS, model="frozen")
    words[1:2] = [frozen.folder, "--model", frozen.weights, *frozen.facts]
    assert "does not train layers.0" in refusal(*words)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda layer: layer["attention"]["rope"].update(scaling="yarn"), "rope.scaling"),
        (lambda layer: layer["attention"]["inner_attention"].update(window_size=[3, 0]), "window_size"),
        (lambda layer: layer["ffn_norm"].update(eps=1e-3), "ffn_norm_eps"),
        (lambda layer: layer["attention"].update(n_heads=2), "n_heads"),
    ],
)
def test_a_source_whose_layers_are_not_llamas(change, named, tmp_path):
    source = saved_by_titan(ranks=2)
    job = changed_job(source.weights / "job.json", tmp_path, lambda job: change(job["model"]["layers"][0]))
    assert named in refusal("convert", source.folder, "--to", "transformers", "-o", tmp_path / "out", "--config", job)


def test_a_checkpoint_of_only_weights(tmp_path):
    source = saved_by_titan(ranks=2)
    trainers.titan(save=tmp_path, save_at=1, seed_checkpoint=True)
    for run in (source.weights, tmp_path):
        words = ["convert", run, "--to", "transformers", "-o", tmp_path.with_suffix(".out"), *job_of(source)]
        assert "seed checkpoint" in refusal(*words)
    assert as_json(*words, "--step", 0, "--tolerance", 0.1, "--batch-size", 12)["optimizer_state"] == "restarted"
    resumed = resume_in_trainer(tmp_path.with_suffix(".out"))
    assert resumed.of("loss")[0] == pytest.approx(trainers.titan(steps=1).of("loss")[0], abs=1e-5)


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """A conversion, and the whole config that torchtitan has saved as it started from there."""
    out = tmp_path_factory.mktemp("titan") / "out"
    convert(architectures.in_trainer("llama3").folder, "torchtitan", out)
    resume_in_titan(out)
    shutil.rmtree(out / "checkpoint/step-14")
    return out


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (lambda job: None, []),
        (lambda job: job["optim"].update(max_norm=1.0), ["clipping-changed"]),
        (lambda job: job["optim"].update(max_norm=0), ["clipping-changed"]),
        (lambda job: job["optim"]["lr_scheduler"].update(total_steps=20), ["rate-jump"]),
        (lambda job: job["optim"]["optimizer"]["optimizers"][1].update(lr=1e-3), ["rate-jump"]),
        (lambda job: job["training"].update(mixed_precision_param="bfloat16"), ["precision-changed"]),
        (lambda job: job["training"].update(num_tokens_per_train_step=120), ["batch-changed"]),
        (lambda job: job["checkpointer"].update(exclude_from_loading=[]), ["load-fails"]),
        (lambda job: job["model"]["layers"][1]["attention"]["rope"].update(theta=1e4), ["model-changed"]),
    ],
)
def test_check_compares_a_launch_with_the_conversion(change, found, launched, tmp_path):
    assert finding_codes(launched, "--config", changed_job(launched / JOB, tmp_path, change)) == found


def test_check_does_not_guess_what_a_config_function_sets(launched):
    command = ["torchrun", "-m", "torchtitan.train", "--module", "mine", "--config", "run"]
    assert "Python function" in refusal("check", launched, "--", *command)
