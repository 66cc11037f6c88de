"""A whole run's move with bad input, and what such a move needs of the machine."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

import lrshim
from loops.shared_job import model_for
from lrshim.formats import dcp_items, files
from lrshim.frameworks.transformers import declared, model, model_config
from lrshim.frameworks.transformers.architectures import ARCHITECTURES
from support import architectures, loops, moves
from support.architectures import CONFIGS, convert
from support.commands import as_json, fingerprint, lrshim_cli, refusal
from support.optimizer_files import edit

pytestmark = pytest.mark.xdist_group("megatron")


def copy_with(name, tmp_path, **changes):
    run = shutil.copytree(architectures.in_trainer(name).folder, tmp_path / "run")
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps({**config, **changes}))
    return run


def refused(run, tmp_path, *flags, to="megatron"):
    before = fingerprint(run)
    said = refusal("convert", run, "--to", to, "-o", tmp_path / "out", *flags)
    assert fingerprint(run) == before and not list(tmp_path.glob("*out*"))
    return " ".join(said.split())


@pytest.mark.parametrize("name", CONFIGS)
def test_a_declared_architecture_has_the_real_models_parameters_in_their_order(name, tmp_path):
    transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**CONFIGS[name])).save_pretrained(
        tmp_path
    )
    ours, real = declared.at(tmp_path / "config.json"), model.described(tmp_path)
    assert list(ours.shapes.items()) == list(real.shapes.items())
    assert (ours.groups, ours.ties) == (real.groups, real.ties)


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=lambda architecture: architecture.model_type)
def test_a_key_that_is_left_out_has_transformers_own_default(architecture):
    full = transformers.AutoConfig.for_model(architecture.model_type).to_dict()
    assert model_config.read(architecture, {}).config == model_config.read(architecture, full).config


_LLAMA3 = CONFIGS["llama3"]["rope_scaling"]


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("llama3", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0}}, "rope_type = 'yarn'"),
        ("llama3", {"rope_parameters": {**_LLAMA3, "high_freq_factor": 8.0}}, "high_freq_factor = 8.0"),
        ("llama3", {"rope_parameters": {"rope_theta": 500.5}}, "rope_theta = 500.5"),
        ("llama3", {"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ("llama3", {"is_causal": False}, "is_causal"),
        ("qwen2", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("llama3", {"original_max_position_embeddings": 4096}, "original_max_position_embeddings = 4096"),
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise = 0.1"),
        ("mixtral", {"num_experts_per_tok": 1}, "num_experts_per_tok = 1"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "silu"}, "activation_function"),
    ],
)
def test_a_setting_that_megatron_cannot_have_is_refused_by_name(name, changes, named, tmp_path):
    run = copy_with(name, tmp_path, **changes)
    assert named in refused(run, tmp_path)
    assert convert(run, "accelerate", tmp_path / "same model")["optimizer_state"] == "moved"


@pytest.mark.parametrize(
    ("name", "changes", "code", "flag", "value"),
    [
        ("gpt2", {"embd_pdrop": 0.2, "resid_pdrop": 0.05}, "dropout-changed", "--hidden-dropout", 0.05),
        (
            "mixtral",
            {"output_router_logits": True, "router_aux_loss_coef": 0.02, "num_experts_per_tok": 3},
            "router-loss",
            "--moe-aux-loss-coeff",
            0.03,
        ),
    ],
)
def test_a_difference_in_the_loss_has_to_be_accepted(name, changes, code, flag, value, tmp_path):
    run = copy_with(name, tmp_path, **changes)
    assert f"--ignore {code}" in refused(run, tmp_path)
    assert convert(run, "megatron", tmp_path / "out", "--ignore", code)["launch"][flag] == pytest.approx(value)


def test_dropout_is_carried_both_ways(tmp_path):
    run = copy_with("gpt2", tmp_path, attn_pdrop=0.3, embd_pdrop=0.2, resid_pdrop=0.2)
    launch = convert(run, "megatron", tmp_path / "there")["launch"]
    assert (launch["--attention-dropout"], launch["--hidden-dropout"]) == (0.3, 0.2)
    shutil.rmtree(tmp_path / "there/huggingface")
    convert(tmp_path / "there", "transformers", tmp_path / "back")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "back")
    assert (config.attn_pdrop, config.embd_pdrop, config.resid_pdrop) == (0.3, 0.2, 0.2)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--rotary-percent 0.5", "rotary_percent = 0.5"),
        ("--rotary-interleaved", "rotary_interleaved"),
        ("--hidden-dropout 0.1", "--ignore dropout-changed"),
        ("--eod-mask-loss", "--ignore document-masking"),
        ("--normalization LayerNorm", "None of the declared architectures"),
    ],
)
def test_a_setting_of_megatrons_that_transformers_cannot_have(flags, said, tmp_path):
    assert said in refused(architectures.in_megatron("mistral", flags).folder, tmp_path, to="transformers")


def test_heads_that_do_not_divide_the_width_are_not_a_llamas():
    model = model_config.read(ARCHITECTURES[0], {"hidden_size": 18, "num_attention_heads": 4, "head_dim": 6}).config
    assert transformers.AutoConfig.for_model(**model_config.declare(model, None).settings).sliding_window is None


def test_another_architecture_is_sent_to_into(tmp_path):
    said = refused(moves.saved("trainer", model="neox").folder, tmp_path)
    assert "GPTNeoXForCausalLM" in said and "--into" in said


@pytest.mark.parametrize("to", ["megatron", "accelerate"])
@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"intermediate_size": 32}, "gate_proj.weight has the shape (32, 16)"),
        ({"num_hidden_layers": 3}, "model.layers.2.self_attn.q_proj.weight"),
        ({"tie_word_embeddings": True}, "ties lm_head.weight"),
        ({"num_attention_heads": "four"}, "num_attention_heads is 'four'"),
    ],
)
def test_a_config_that_disagrees_with_the_tensors(changes, said, to, tmp_path):
    assert said in refused(copy_with("mistral", tmp_path, **changes), tmp_path, to=to)


def test_a_config_with_fewer_layers_than_the_tensors(tmp_path):
    assert "model.layers.1." in refused(copy_with("mistral", tmp_path, num_hidden_layers=1), tmp_path)


def test_a_missing_shard_and_a_full_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SHARD_BYTES", 5000)
    run = tmp_path / "run"
    convert(architectures.in_megatron("mistral").folder, "transformers", run)
    shards = sorted(run.glob("*.safetensors"))
    assert len(shards) > 3
    assert not transformers.AutoModelForCausalLM.from_pretrained(run, output_loading_info=True)[1]["missing_keys"]
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
        assert "MB free" in refused(run, tmp_path)
    shards[1].unlink()
    assert shards[1].name in refused(run, tmp_path)


def test_small_chunks_in_several_files_load_in_torch(tmp_path, monkeypatch):
    source = architectures.in_trainer("mixtral").folder
    convert(source, "megatron", tmp_path / "whole")
    monkeypatch.setattr(files, "SHARD_BYTES", 100_000)
    monkeypatch.setattr(dcp_items, "_CHUNK_BYTES", 1000)
    convert(source, "megatron", tmp_path / "chunked")
    assert len(list(tmp_path.glob("chunked/iter_*/*.distcp"))) > 2
    loaded = []
    for name in ("whole", "chunked"):
        loaded.append({"decoder.layers.mlp.experts.experts.linear_fc1.weight": torch.empty(2, 4, 48, 16)})
        dcp.load(loaded[-1], checkpoint_id=tmp_path / name / "iter_0000006")
    assert torch.equal(*(next(iter(state.values())) for state in loaded))
    assert lrshim.diff(source, tmp_path / "chunked", tensors=True).same


@pytest.mark.parametrize("name", ["gpt2", "qwen3_moe", "mixtral"])
def test_neither_torch_nor_transformers_is_imported(name, tmp_path):
    program = "import sys; sys.modules.update(torch=None, transformers=None); from lrshim.cli import main; main()"
    source = architectures.in_trainer(name).folder
    for words in (
        ["convert", source, "--to", "megatron", "-o", "megatron"],
        ["convert", "megatron", "--to", "deepspeed", "-o", "zero"],
        ["convert", "zero", "--to", "transformers", "-o", "trainer"],
        ["diff", source, "trainer", "--tensors"],
    ):
        done = subprocess.run([sys.executable, "-c", program, *words], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_the_tokenizer_goes_along_and_nothing_else(tmp_path):
    run = copy_with("llama2", tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "notes.txt", "train.py"):
        (run / name).write_text("{}")
    convert(run, "megatron", tmp_path / "there")
    convert(tmp_path / "there", "accelerate", tmp_path / "back")
    names = {path.name for path in (tmp_path / "back").iterdir()}
    assert {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"} <= names
    assert not names & {"notes.txt", "train.py", "trainer_state.json"}


@pytest.mark.parametrize("name", ["state.pt", "state.PTH", "state.bin", "state.json"])
def test_an_output_that_is_named_like_a_file_gets_the_schedulers_state(name, tmp_path):
    out = convert(architectures.in_trainer("gpt2").folder, "megatron", tmp_path / name)
    assert out["optimizer_state"] is None and torch.load(tmp_path / name)["num_steps"] == 72


def test_a_source_with_no_weights_gives_the_schedulers_state_under_any_name(tmp_path):
    run = copy_with("gpt2", tmp_path)
    (run / "model.safetensors").unlink()
    convert(run, "megatron", tmp_path / "out")
    assert (tmp_path / "out").is_file()


def test_an_earlier_launch_file_does_not_outlive_a_new_plan(tmp_path):
    convert(architectures.in_megatron("mistral").folder, "transformers", tmp_path / "first")
    as_json("replan", tmp_path / "first", "--end", 30, "-o", tmp_path / "longer")
    assert json.loads((tmp_path / "longer/lrshim-trainer-args.json").read_text())["max_steps"] == 30


def _wrapped(tmp_path, model, with_a_head=False):
    """Lightning's checkpoint of a module that has the model as self.model, and a buffer of its own."""
    wrapper = torch.nn.ModuleDict({"model": model, **({"head": torch.nn.Linear(3, 3)} if with_a_head else {})})
    wrapper.register_buffer("seen", torch.ones(2))
    optimizer = torch.optim.AdamW(wrapper.named_parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    sum(p.sum() for p in wrapper.parameters() if p.requires_grad).backward()
    optimizer.step(), scheduler.step()
    state = {"optimizer_states": [optimizer.state_dict()], "lr_schedulers": [scheduler.state_dict()], "global_step": 1}
    (tmp_path / "run").mkdir()
    torch.save(
        {**state, "state_dict": wrapper.state_dict(), "pytorch-lightning_version": "2.6.0"}, tmp_path / "run/a.ckpt"
    )
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path / "config")
    return tmp_path / "run/a.ckpt", wrapper


@pytest.mark.parametrize("kind", ["llama", "neox"])
@pytest.mark.parametrize("has_a_config", [True, False])
def test_a_wrappers_prefix_goes_though_the_wrapper_has_a_buffer(kind, has_a_config, tmp_path):
    source, wrapper = _wrapped(tmp_path, model_for({"model": kind}))
    out = convert(
        source,
        "transformers",
        tmp_path / "out",
        "--until",
        10,
        *(["--model", tmp_path / "config"] if has_a_config else []),
    )
    assert load_file(tmp_path / "out/model.safetensors").keys() == wrapper.model.state_dict().keys()
    assert "not in the output: seen" in " ".join(out["notes"])
    convert(source, "lightning", tmp_path / "same.ckpt", "--no-optimizer")
    assert torch.load(tmp_path / "same.ckpt")["state_dict"].keys() == wrapper.state_dict().keys()


def test_a_wrapper_that_trains_a_head_of_its_own(tmp_path):
    source, wrapper = _wrapped(tmp_path, model_for({}), with_a_head=True)
    assert "'head.weight'" in refused(source.parent, tmp_path, "--model", tmp_path / "config", to="torch")
    convert(source, "torch", tmp_path / "out", "--attribute", "")
    assert load_file(tmp_path / "out/model.safetensors").keys() == wrapper.state_dict().keys()


@pytest.mark.parametrize("with_a_head", [True, False])
@pytest.mark.parametrize("has_a_config", [True, False])
def test_without_the_optimizer_a_wrappers_own_weights_are_asked_about(with_a_head, has_a_config, tmp_path):
    source, wrapper = _wrapped(tmp_path, model_for({}), with_a_head)
    flags = ["--no-optimizer", "--until", 10, *(["--model", tmp_path / "config"] if has_a_config else [])]
    assert "--attribute" in refused(source.parent, tmp_path, *flags, to="transformers")
    convert(source, "transformers", tmp_path / "out", *flags, "--attribute", "model")
    assert load_file(tmp_path / "out/model.safetensors").keys() == wrapper.model.state_dict().keys()


def test_trainer_never_gets_the_names_of_a_wrapper_that_nothing_explains(tmp_path):
    source, _ = _wrapped(tmp_path, model_for({}), with_a_head=True)
    assert "model, head" in refused(source.parent, tmp_path, "--until", 10, to="transformers")


def test_the_config_of_an_undeclared_model_is_compared_with_named_parameters(tmp_path):
    source, _ = _wrapped(tmp_path, model_for({}))
    convert(source, "torch", tmp_path / "named", "--until", 10)
    model_for({"model": "neox"}).save_pretrained(tmp_path / "other")
    assert "By the model's config" in refused(
        tmp_path / "named", tmp_path, "--model", tmp_path / "other", to="lightning"
    )


@pytest.mark.parametrize("other", ["neox", "as megatron's gpt2"])
def test_another_models_config_is_refused(other, tmp_path):
    model_for({"model": other}).save_pretrained(tmp_path / "other")
    source = moves.saved("own_file")
    flags = ["--model", tmp_path / "other", "--model-order", *source.facts]
    assert "By the model's config" in refused(source.folder, tmp_path, *flags, to="transformers")


def test_an_adapters_frozen_base_stays_out_of_trainers_groups(tmp_path):
    source = moves.saved("own_file", model="lora", with_frozen=True, one_group=True)
    convert(source.folder, "transformers", tmp_path / "out", "--model-order", *source.facts)
    names = [
        name
        for group in torch.load(tmp_path / "out/optimizer.pt")["param_groups"]
        for name in group.get("param_names", ())
    ]
    assert names and all(".lora_" in name for name in names)


def test_a_finished_run_is_said_to_be_finished(tmp_path):
    run = loops.once(lambda to: loops.whole_run("trainer", save=to, save_at=14), "finished")[0]
    assert "has finished" in refused(run, tmp_path)


class TestDiff:
    def test_it_names_the_first_weight_that_differs_across_formats(self, tmp_path):
        run = copy_with("llama3", tmp_path)
        convert(run, "megatron", tmp_path / "out")
        assert "are equal" in lrshim_cli("diff", run, tmp_path / "out", "--tensors").stdout
        weights = load_file(run / "model.safetensors")
        weights["model.layers.1.self_attn.k_proj.weight"][9, 2] += 0.5
        save_file(weights, run / "model.safetensors")
        found = as_json("diff", run, tmp_path / "out", "--tensors", status=1)
        assert not found["same"] and found["tensors"]["first"] == "model.layers.1.self_attn.k_proj.weight"
        assert "1 of its 256 values, by up to 0.5" in found["tensors"]["cause"]
        assert (
            lrshim.diff(tmp_path / "out", run, tensors=True).first_tensor
            == "decoder.layers.1.self_attention.linear_qkv.weight"
        )

    def test_a_moment_that_differs_and_an_optimizer_that_restarted(self, tmp_path):
        source, run = architectures.in_trainer("qwen3").folder, copy_with("qwen3", tmp_path)
        optimizer = torch.load(run / "optimizer.pt")
        optimizer["state"][1]["exp_avg_sq"][0, 0] *= 2
        torch.save(optimizer, run / "optimizer.pt")
        assert (
            lrshim.diff(source, run, tensors=True).first_tensor == "model.layers.0.self_attn.q_proj.weight.exp_avg_sq"
        )
        convert(source, "accelerate", tmp_path / "out", "--no-optimizer")
        assert "Only A has optimizer state" in lrshim.diff(source, tmp_path / "out", tensors=True).tensors.cause


@pytest.mark.parametrize("flags", [[], ["--to", "transformers"]])
def test_weights_of_another_step_than_their_master_weights(flags, tmp_path):
    source = shutil.copytree(moves.saved("engine", 3, stage=1).folder, tmp_path / "run")
    edit(next(source.glob("*/*model_states.pt")), lambda saved: saved["module"]["model.norm.weight"][-1].add_(1))
    assert "model.norm.weight is not a rounding of its master" in refusal(
        "convert", source, *flags, "-o", tmp_path / "o"
    )
    assert not (tmp_path / "o").exists()
