"""A move accounts for every tensor, and asks for what only the user's script knows."""

import json
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from loops.shared_job import model_for
from lrshim.formats.tensors import FileRange
from support import loops
from support.checkpoints import train
from support.commands import as_json, finding_codes, lrshim_cli, refusal
from support.moves import resumed, saved
from support.own_script import (
    STEPS,
    Script,
    assert_same_moments,
    record_of,
    trainers_moments,
    universal_moments,
    weights_in,
)

pytestmark = pytest.mark.xdist_group("moves")


def llama_script(order=list, frozen=(), **options):
    """With Trainer's two groups, each in some order."""
    model = model_for({})
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(frozen))
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    groups = [order([name for name in names if ("norm" in name) == is_norm]) for is_norm in (False, True)]
    return Script.of(model, groups, **options).train()


def top_layer_first(names):
    swapped = [name.replace("layers.0", "layers.X").replace("layers.1", "layers.0") for name in names]
    return [name.replace("layers.X", "layers.1") for name in swapped]


def pretrained(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def to_trainer(source, into, folder, *flags):
    return ["convert", source, "--to", "transformers", "--into", into, "-o", folder / "out", *flags]


def refused(words):
    said = refusal(*words)
    assert not Path(words[words.index("-o") + 1]).exists() and "--no-optimizer" in said
    return said


def assert_trainer_gets(script, folder, frozen=()):
    model = model_for({})
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(frozen))
    assert_same_moments(trainers_moments(folder / "out", model), script.moments)


# Whose moment is whose


@pytest.mark.parametrize("with_metadata", [False, True])
@pytest.mark.parametrize("order", [sorted, lambda keys: sorted(keys, key=lambda key: "v_proj" in key)])
@pytest.mark.parametrize("model", ["llama", "as megatron's gpt2"])
def test_a_files_key_order_is_no_evidence(model, order, with_metadata, tmp_path):
    source = saved("engine", 2, stage=2, model=model)
    into = shutil.copytree(source.weights, tmp_path / "weights", ignore=shutil.ignore_patterns("*.safetensors"))
    state = model_for({"model": model, "weights": source.weights}).state_dict()
    for key in order(list(state)):
        state.move_to_end(key)
    torch.save(state if with_metadata else dict(state), into / "pytorch_model.bin")
    out = source.convert("transformers", into, tmp_path / "out")
    source.assert_goes_on(resumed("trainer", tmp_path / "out", out, model=model))


@pytest.mark.parametrize("order", [sorted, top_layer_first, list])
def test_a_scripts_own_order_is_asked_for(order, tmp_path, capsys):
    script = llama_script(order)
    words = to_trainer(script.save(tmp_path / "run"), pretrained(script.model, tmp_path / "weights"), tmp_path)
    question = refused(words)
    assert "--model-order" in question and "named_parameters())" in question
    # The lines in the question make the file that answers it.
    code = "\n".join(line.strip() for line in question.splitlines() if line.startswith("    "))
    capsys.readouterr()
    exec(code, {"model": script.model, "optimizer": script.optimizer})
    (tmp_path / "names").write_text(capsys.readouterr().out)
    as_json(*words, *(["--model-order"] if order is list else ["--names", tmp_path / "names"]))
    assert_trainer_gets(script, tmp_path)


def test_names_that_torch_or_an_earlier_move_recorded_settle_it(tmp_path):
    script = llama_script(top_layer_first, named=True)
    weights = pretrained(script.model, tmp_path / "weights")
    as_json("convert", script.save(tmp_path / "run"), "--to", "torch", "--into", weights, "-o", tmp_path / "first")
    as_json(*to_trainer(tmp_path / "first", weights, tmp_path))
    assert_trainer_gets(script, tmp_path)


def test_an_optimizer_that_was_handed_to_trainer_is_not_taken_for_its_own(tmp_path):
    model = model_for({})
    names = [name for name, _ in model.named_parameters()]
    groups = [top_layer_first([name for name in names if ("norm" in name) == is_norm]) for is_norm in (False, True)]
    script = Script.of(model, groups, lr=5e-5)
    options = {"use_cpu": True, "report_to": [], "max_steps": 8, "save_steps": 4, "disable_tqdm": True}
    data = [{"input_ids": torch.arange(4) + n % 8, "labels": torch.arange(4)} for n in range(64)]
    arguments = transformers.TrainingArguments(str(tmp_path / "run"), **options)
    transformers.Trainer(model, arguments, train_dataset=data, optimizers=(script.optimizer, None)).train()
    checkpoint = tmp_path / "run/checkpoint-4"
    assert "--names" in refused(
        ["convert", checkpoint, "--to", "deepspeed", "--into", checkpoint, "-o", tmp_path / "out"]
    )


@pytest.mark.parametrize(
    ("damage", "line", "word"),
    [
        (lambda names: names[:-1], 20, "model.norm.weight"),
        (lambda names: ["Parameters", *names], 1, "Parameters"),
        (lambda names: [*names[:4], names[4] + " oops", *names[5:]], 5, "oops"),
        (lambda names: [*names[:7], "model.layers.0.mlp.dwon_proj.weight", *names[8:]], 8, "dwon_proj"),
        (lambda names: names[:2] + names[3:], 4, "shape"),
        (lambda names: [*names, names[0]], 22, "line 1 too"),
    ],
)
def test_a_list_that_does_not_fit_is_refused_by_its_line(damage, line, word, tmp_path):
    script = llama_script()
    (tmp_path / "names").write_text("\n".join(damage(script.names)))
    words = to_trainer(script.save(tmp_path / "run"), pretrained(script.model, tmp_path / "weights"), tmp_path)
    said = refused([*words, "--names", tmp_path / "names", "--model-order"])
    assert f"names, line {line}:" in said and word in said


def test_a_list_is_checked_where_the_names_are_known_too(tmp_path):
    source = saved("engine", 3, stage=1)
    (tmp_path / "names").write_text("\n".join(list(load_file(source.weights / "model.safetensors"))[:-1]))
    assert "model.norm.weight" in refused(
        to_trainer(source.folder, source.weights, tmp_path, "--names", tmp_path / "names")
    )


def test_one_list_is_not_taken_for_both_sides(tmp_path):
    script = llama_script(top_layer_first)
    stub = Script.of(script.model, [script.names[:16][::-1], script.names[16:]], lr=0.0).train(1)
    words = ["convert", script.save(tmp_path / "run"), "--to", "torch", "--into", stub.save(tmp_path / "stub")]
    words += ["-o", tmp_path / "out", "--names", script.write_names(tmp_path / "names")]
    assert "--to-names" in refused(words)
    as_json(*words, "--to-names", stub.write_names(tmp_path / "to-names"))
    assert_same_moments(stub.load_optimizer(torch.load(tmp_path / "out/last.pt")["optimizer"]).moments, script.moments)


@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2", "Qwen3"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_the_commonest_decoders_move_to_trainer_without_torch(family, is_tied, tmp_path):
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 11, "head_dim": 4}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "attention_bias": is_tied, "mlp_bias": is_tied}
    config = getattr(transformers, f"{family}Config")(**sizes, tie_word_embeddings=is_tied)
    model = transformers.AutoModelForCausalLM.from_config(config)
    script = Script.of(model, [sorted(dict(model.named_parameters()))], named=True).train()
    program = "import sys; sys.modules['torch'] = None; from lrshim.cli import main; main()"
    words = to_trainer(script.save(tmp_path / "run"), pretrained(model, tmp_path / "weights"), tmp_path)
    subprocess.run([sys.executable, "-c", program, *words], check=True, capture_output=True)
    assert_same_moments(trainers_moments(tmp_path / "out", model), script.moments)


# The weights


@pytest.mark.parametrize("stale", ["pytorch_model.bin", "model.safetensors", "model.pt"])
def test_the_output_has_only_the_proved_weights(stale, tmp_path):
    source = saved("trainer", 2, model="llama")
    into = pretrained(model_for({"weights": source.weights}), tmp_path / "weights", max_shard_size="4KB")
    older = model_for({}).state_dict()
    save_file(older, into / stale) if stale.endswith("safetensors") else torch.save(older, into / stale)
    out = source.convert("transformers", into, tmp_path / "out")
    assert len(weights_in(tmp_path / "out")) == 1 and not (tmp_path / "out" / stale).exists()
    source.assert_goes_on(resumed("trainer", tmp_path / "out", out))
    # With nothing to prove either, they must agree.
    assert "different values" in refusal(*to_trainer(source.folder, into, tmp_path / "weights-only", "--no-optimizer"))


def test_a_source_with_two_sets_of_weights_is_refused(tmp_path):
    copy = shutil.copytree(saved("trainer", 2, model="llama").folder, tmp_path / "copy")
    torch.save(model_for({}).state_dict(), copy / "pytorch_model.bin")
    assert "pytorch_model.bin" in refused(
        ["convert", copy, "--to", "deepspeed", "--into", copy, "-o", tmp_path / "out"]
    )


@pytest.mark.parametrize(("name", "prefix"), [("model.pt", ""), ("pytorch_model.bin", "_orig_mod.module.")])
def test_weights_that_trainer_would_not_load_are_written_so_that_it_does(name, prefix, tmp_path):
    source = saved("trainer", 2, model="llama")
    into = shutil.copytree(source.weights, tmp_path / "weights", ignore=lambda _, names: set(names) - {"config.json"})
    torch.save(
        {prefix + key: value for key, value in load_file(source.weights / "model.safetensors").items()}, into / name
    )
    out = source.convert("transformers", into, tmp_path / "out")
    assert list(weights_in(tmp_path / "out")) == ["model.safetensors"]
    source.assert_goes_on(resumed("trainer", tmp_path / "out", out))


def test_equal_values_do_not_show_a_tie(tmp_path):
    frozen = ("model.layers.0.",)
    script = llama_script(frozen=frozen, lr=1e-4, named=True)
    source, trained = script.save(tmp_path / "run"), {k: v.clone() for k, v in script.model.state_dict().items()}
    into = pretrained(script.model.bfloat16(), tmp_path / "weights")
    assert (load_file(into / "model.safetensors")["model.norm.weight"] == 1).all()
    as_json(*to_trainer(source, into, tmp_path))
    written = load_file(tmp_path / "out/model.safetensors")
    for name, weight in trained.items():
        assert torch.equal(written[name], weight.bfloat16() if name.startswith(frozen) else weight), name
    assert set(record_of(tmp_path / "out")["frozen"]) == {name for name in trained if name.startswith(frozen)}


def test_a_tied_source_does_not_go_into_an_untied_model(tmp_path):
    source = saved("own_file", model="tied")
    untied = model_for({})
    untied.load_state_dict(torch.load(source.folder / "last.pt")["model"])
    into = pretrained(untied, tmp_path / "weights")
    with pytest.raises(AssertionError, match=r"lm_head\.weight, which the source neither trains nor has frozen"):
        source.convert("transformers", into, tmp_path / "out", "--model-order")


# Each tensor


def with_a_nan(entry, weights):
    entry["exp_avg_sq"][0, 0] = torch.nan


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (with_a_nan, "exp_avg_sq of model.layers.0.mlp.up_proj.weight has a NaN"),
        (
            lambda entry, _: entry["exp_avg"][1].fill_(torch.inf),
            "exp_avg of model.layers.0.mlp.up_proj.weight has an inf",
        ),
        (lambda entry, _: entry["exp_avg_sq"].neg_(), "up_proj.weight has a negative value"),
        (lambda _, weights: weights["lm_head.weight"][2].fill_(torch.nan), "weight of lm_head.weight has a NaN"),
        (lambda entry, _: entry.update({k: entry[k].T for k in ("exp_avg", "exp_avg_sq")}), "has the shape (12, 23)"),
        (lambda entry, _: entry["step"].zero_(), "has moments at step 0"),
    ],
)
def test_a_faulty_tensor_is_refused_by_name(damage, words, tmp_path):
    script = llama_script(named=True)
    with torch.no_grad():
        damage(script.optimizer.state[script.model.model.layers[0].mlp.up_proj.weight], script.model.state_dict())
    assert words in refused(
        to_trainer(script.save(tmp_path / "run"), pretrained(script.model, tmp_path / "w"), tmp_path)
    )


def test_a_nan_in_the_targets_weights_is_called_that(tmp_path):
    script = llama_script(named=True)
    source = script.save(tmp_path / "run")
    script.model.lm_head.weight.data[0, 0] = torch.nan
    assert "lm_head.weight has a NaN" in refused(to_trainer(source, pretrained(script.model, tmp_path / "w"), tmp_path))


def test_parameters_that_a_second_optimizer_trains_are_not_taken_for_frozen(tmp_path):
    model = model_for({})
    script = Script.of(model, [[name for name, p in model.named_parameters() if p.ndim < 2]], named=True)
    other = torch.optim.SGD([p for p in model.parameters() if p.ndim > 1], lr=0.3, momentum=0.9)
    script.optimizer.register_step_post_hook(lambda *_: other.step())
    source = script.train().save(tmp_path / "run")
    torch.save({**torch.load(source / "last.pt"), "sgd": other.state_dict()}, source / "last.pt")
    assert "second optimizer" in refused(to_trainer(source, pretrained(model, tmp_path / "weights"), tmp_path))


def test_an_optimizer_of_another_step_is_refused_and_reported(tmp_path):
    train(tmp_path / "run", lr_scheduler_type="constant", max_steps=25, save_steps=5)
    for other in (25, 5):
        mixed = shutil.copytree(tmp_path / "run/checkpoint-10", tmp_path / f"mixed-{other}")
        assert finding_codes(mixed) == []
        shutil.copy(tmp_path / f"run/checkpoint-{other}/optimizer.pt", mixed)
        assert finding_codes(mixed) == ["optimizer-step"] and finding_codes(mixed, "--ignore", "optimizer-step") == []
        words = ["convert", mixed, "--to", "accelerate", "--into", mixed, "-o", tmp_path / f"out-{other}"]
        assert f"has made {other} steps" in refused(words)
        as_json(*words, "--ignore", "optimizer-step")


# The default


def test_the_state_moves_unless_it_is_left_behind(tmp_path):
    source = saved("engine", 3, stage=1)
    moved = source.convert("transformers", source.weights, tmp_path / "out")
    assert moved["optimizer_state"] == "moved"
    source.assert_goes_on(resumed("trainer", tmp_path / "out", moved))
    said = lrshim_cli(*to_trainer(source.folder, source.weights, tmp_path / "out", "--no-optimizer")).stdout
    assert "NOT moved, and the moments start at 0" in said


def test_another_runs_checkpoint_takes_only_the_schedule(tmp_path):
    source, other = saved("engine", 3, stage=1), saved("trainer", 2, model="llama").folder
    said = lrshim_cli(*to_trainer(source.folder, other, tmp_path)).stdout
    assert "the target keeps its own state" in said and record_of(tmp_path / "out")["optimizer_state"] == "kept"
    before, after = (torch.load(folder / "optimizer.pt")["state"] for folder in (other, tmp_path / "out"))
    assert all(torch.equal(before[index]["exp_avg"], after[index]["exp_avg"]) for index in before)
    assert finding_codes(tmp_path / "out") == []
    assert "is not the source's" in refused(to_trainer(source.folder, other, tmp_path / "out", "--optimizer"))


def test_a_stub_whose_weights_have_moved_is_not_taken_for_another_run(tmp_path):
    script = llama_script(named=True)
    source = script.save(tmp_path / "run")
    stub = Script.of(script.model, [script.names], named=True).train(1).save(tmp_path / "stub")
    assert "is not the source's" in refused(
        ["convert", source, "--to", "torch", "--into", stub, "-o", tmp_path / "out"]
    )


def test_a_loop_that_is_named_gets_its_own_checkpoint(tmp_path):
    source = saved("trainer", 2, model="llama")
    words = ["convert", source.folder, "--into", source.folder, "--to"]
    said = lrshim_cli(*words, "accelerate", "-o", tmp_path / "shown").stdout
    assert "load_state" in said and "Trainer" not in said
    assert "Trainer" not in lrshim_cli("convert", source.folder, "--to", "accelerate").stdout
    out = as_json(*words, "accelerate", "--to-processes", 2, "-o", tmp_path / "out")
    source.assert_goes_on(resumed("accelerated", tmp_path / "out", out, 2))
    assert finding_codes(tmp_path / "out") == [] and as_json("inspect", tmp_path / "out")["processes"] == 2
    out = as_json(*words, "lightning", "--attribute", "net", "-o", tmp_path / "lit")
    source.assert_goes_on(resumed("lit", tmp_path / "lit/last.ckpt", out))


def test_a_stub_gets_the_sources_buffers_and_counters(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(7, 4), torch.nn.BatchNorm1d(6), torch.nn.Linear(4, 4))
    names = [[name for name, _ in model.named_parameters()]]
    source = Script.of(model, names).train().save(tmp_path / "run")
    stub = Script.of(model, names, lr=0.0).train(1).save(tmp_path / "stub") / "last.pt"
    torch.save({**torch.load(stub), "step": 1, "iter_num": 0, "seed": 1}, stub)
    as_json("convert", source, "--to", "torch", "--into", stub, "--model-order", "-o", tmp_path / "out.pt")
    before, after = torch.load(source / "last.pt")["model"], torch.load(tmp_path / "out.pt")
    assert all(torch.equal(after["model"][name], before[name]) for name in before)
    assert (after["step"], after["iter_num"], after["seed"]) == (STEPS, STEPS - 1, 1)


def test_a_script_is_told_all_that_it_must_build(tmp_path):
    source = saved("trainer", launch={"max_grad_norm": 0.3})
    said = lrshim_cli("convert", source.folder, "--to", "accelerate", "--into", source.weights, "-o", tmp_path / "out")
    assert "clipped to a norm of 0.3; fp32 precision" in " ".join(said.stdout.split())
    code = said.stdout.partition("before the model is wrapped:\n")[2].partition("\nNext:")[0]
    exec(textwrap.dedent(code), built := {"model": model_for({})})
    assert built["scheduler"].base_lrs == [2e-2] * 2
    built["optimizer"].load_state_dict(torch.load(tmp_path / "out/optimizer.bin"))
    # A second move still knows what the first recorded.
    again = as_json(*to_trainer(tmp_path / "out", source.weights, tmp_path / "second"))
    assert again["requires"].items() >= {"batch_size": 12, "clipping": 0.3}.items()


# Ordinary inputs


def test_a_module_that_the_config_knows_nothing_of(tmp_path):
    def with_a_head():
        model = model_for({})
        model.value_head = torch.nn.Linear(37, 37, bias=False)
        model.lm_head.register_forward_hook(lambda module, inputs, output: model.value_head(output))
        return model

    script = Script.of(model := with_a_head(), [[name for name, _ in model.named_parameters()]]).train()
    as_json(*to_trainer(script.save(tmp_path / "run"), pretrained(model, tmp_path / "w"), tmp_path, "--model-order"))
    assert_same_moments(trainers_moments(tmp_path / "out", with_a_head()), script.moments)


@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapter_whose_base_is_not_here_moves_by_a_list(use_dora, tmp_path):
    import peft

    model = peft.get_peft_model(model_for({}), peft.LoraConfig(r=2, target_modules=["q_proj"], use_dora=use_dora))
    script = Script.of(model, [[name for name, p in model.named_parameters() if p.requires_grad]]).train()
    into = ["--into", pretrained(model, tmp_path / "adapter"), "--names", script.write_names(tmp_path / "names")]
    as_json("convert", script.save(tmp_path / "run"), "--to", "accelerate", *into, "-o", tmp_path / "out")
    assert not model.load_state_dict(load_file(tmp_path / "out/model.safetensors"), strict=False).unexpected_keys
    wanted = script.moments
    assert_same_moments(script.load_optimizer(torch.load(tmp_path / "out/optimizer.bin")).moments, wanted)


@pytest.mark.parametrize("model", ["neox", "experts"])
def test_a_relative_or_linked_target(model, tmp_path, monkeypatch):
    source = saved("engine", 2, stage=2, model=model)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(source.weights, "relative")
    Path("linked").symlink_to(source.weights)
    for into in ("relative", "linked"):
        out = source.convert("transformers", into, f"{into}-out")
    source.assert_goes_on(resumed("trainer", tmp_path / "linked-out", out, model=model))


def test_a_compiled_data_parallel_model(tmp_path):
    script = llama_script()
    source = script.save(tmp_path / "run", torch.compile(torch.nn.DataParallel(script.model)))
    assert next(iter(torch.load(source / "last.pt")["model"])).startswith("_orig_mod.module.")
    as_json(*to_trainer(source, pretrained(script.model, tmp_path / "weights"), tmp_path, "--model-order"))
    assert_trainer_gets(script, tmp_path)


def test_to_a_lightning_module_that_calls_its_model_model_and_back(tmp_path):
    source, built = saved("trainer", 2, model="llama"), {"attribute": "model"}
    loops.whole_run("lit", weights=source.weights, save=tmp_path / "stub", save_at=1, until=1, **built)
    out = source.convert("lightning", tmp_path / "stub/last.ckpt", tmp_path / "out.ckpt", "--model-order")
    source.assert_goes_on(resumed("lit", tmp_path / "out.ckpt", out, **built))
    out = as_json(*to_trainer(tmp_path / "out.ckpt", source.weights, tmp_path))
    source.assert_goes_on(resumed("trainer", tmp_path / "out", out))


def test_lora_from_trainer_to_accelerate(tmp_path):
    source = saved("trainer", 2, model="lora")
    into = shutil.copytree(source.folder, tmp_path / "adapter")
    out = source.convert("accelerate", into, tmp_path / "partial")
    assert "strict=False" in " ".join(out["notes"])
    source.assert_goes_on(resumed("accelerated", tmp_path / "partial", out, model="lora", strict=False))

    settings = json.loads((into / "adapter_config.json").read_text())
    settings["base_model_name_or_path"] = str(pretrained(model_for({}), tmp_path / "base"))
    (into / "adapter_config.json").write_text(json.dumps(settings))
    out = source.convert("transformers", into, tmp_path / "out", "--layout", "accelerate")
    assert "strict=False" not in " ".join(out["notes"])
    source.assert_goes_on(resumed("accelerated", tmp_path / "out", out, model="lora"))


@pytest.mark.parametrize("with_frozen", [False, True])
def test_lora_between_trainer_and_a_script_that_hands_adam_every_parameter(with_frozen, tmp_path):
    options = {"model": "lora", "one_group": True, "with_frozen": with_frozen}
    source = saved("trainer", 2, model="lora")
    stub = {"adapter": source.folder, "save": tmp_path / "stub", "save_at": 1, "until": 2}
    loops.whole_run("accelerated", **options, **stub)
    out = source.convert("accelerate", tmp_path / "stub", tmp_path / "there", "--model-order")
    source.assert_goes_on(resumed("accelerated", tmp_path / "there", out, **options))

    source = saved("accelerated", **options)
    shutil.copy(
        saved("trainer", 2, model="lora").folder / "config.json",
        into := shutil.copytree(source.weights, tmp_path / "w"),
    )
    out = source.convert("transformers", into, tmp_path / "out", "--model-order")
    source.assert_goes_on(resumed("trainer", tmp_path / "out", out, model="lora"))


def test_the_work_grows_with_the_number_of_tensors_and_no_faster(tmp_path, monkeypatch):
    """Half are frozen, and all have one shape. Comparing each with each would read them over and over."""
    reads, raw = [], FileRange.raw
    monkeypatch.setattr(FileRange, "raw", lambda *arguments: reads.append(1) or raw(*arguments))
    counts = []
    for size in (40, 160):
        folder = tmp_path / str(size)
        (folder / "weights").mkdir(parents=True)
        layers = (torch.nn.Linear(7, 7, bias=False).requires_grad_(index % 2 == 0) for index in range(size))
        model = torch.nn.Sequential(torch.nn.Embedding(7, 7), *layers)
        names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        script = Script.of(model, [names], named=True).train()
        save_file({k: v.bfloat16() for k, v in model.state_dict().items()}, folder / "weights/model.safetensors")
        reads.clear()
        into = ["--into", folder / "weights", "-o", folder / "out", "--tolerance", 1]
        as_json("convert", script.save(folder / "run"), "--to", "deepspeed", *into)
        assert_same_moments(universal_moments(folder / "out"), script.moments)
        assert record_of(folder / "out")["optimizer_step"] == STEPS
        counts.append(len(reads))
    assert 0 < counts[1] < 4.5 * counts[0]
