"""Runs of DeepSpeed's pipeline engine with tensor parallelism, joined and resumed at other parallelisms."""

import shutil

import pytest
import torch
import transformers

from support import loops, moves
from support.commands import as_json, finding_codes, lrshim_cli, refusal
from support.moves import AT, Saved

pytestmark = pytest.mark.xdist_group("moves")
TAG = f"global_step{AT}"


def launch(ranks=1, **options):
    return loops._launch("pipeline", None, {"ranks": ranks, **options})


def saved(fork, ranks, **options):
    def make(folder):
        return launch(ranks, fork=fork, save=folder, save_at=AT, **options)

    folder, run = loops.once(make, "pipeline", fork, ranks, options)
    return Saved(folder, folder, run)


def megatron():
    return saved("megatron", 4, tp=2, pp=2)


def resumed(out, fork, ranks=1, **options):
    return launch(ranks, fork=fork, load=out, launch={"checkpoint": {"load_universal": True}}, **options)


def edit(path, change):
    state = torch.load(path, weights_only=False)
    change(state)
    torch.save(state, path)


def test_a_split_run_resumes_at_another_parallelism(tmp_path):
    source, out = megatron(), tmp_path / "out"
    assert as_json("convert", source.folder, "-o", out)["launch"]["checkpoint"] == {"load_universal": True}
    source.assert_goes_on(resumed(out, "megatron", 4, tp=4))


@pytest.mark.parametrize(
    ("fork", "sizes"),
    [("bloom", {"ranks": 1}), ("neox", {"ranks": 4, "tp": 2, "pp": 2}), ("script", {"ranks": 2, "tp": 2})],
)
def test_either_the_names_or_the_record_tell_a_loader_how_to_slice(fork, sizes, tmp_path):
    source = saved(fork, **sizes)
    lrshim_cli("convert", source.folder, "-o", tmp_path / "out", "--batch-size", 12)
    source.assert_goes_on(resumed(tmp_path / "out", fork, 2, **{"pp" if fork == "neox" else "tp": 2}))


def test_the_bf16_optimizer_is_joined_as_ds_to_universal_joins_it(tmp_path):
    source, ours, theirs = saved("megatron", 4, tp=2, bf16=True, until=AT + 2), tmp_path / "a", tmp_path / "b"
    assert len(list(source.folder.glob(f"{TAG}/bf16_zero_pp_rank_*"))) == 4
    launch(to_universal=source.folder / TAG, out=theirs / TAG)
    lrshim_cli("convert", source.folder, "-o", ours)
    paths = [path.relative_to(theirs) for path in theirs.glob(f"{TAG}/zero/*/*.pt") if path.stem != "step"]
    assert len(paths) == 3 * 28
    for path in paths:
        one, other = (torch.load(folder / path, weights_only=False) for folder in (ours, theirs))
        assert torch.equal(one.pop("param"), other.pop("param")), path
        assert one == {key: value for key, value in other.items() if key != "vocab_tensor"}
    for other in (ours, theirs):
        assert as_json("diff", source.folder, other, "--tensors")["same"]
    again = resumed(ours, "megatron", 4, tp=2, bf16=True, until=AT + 2)
    assert again.of("loss") == pytest.approx(source.unbroken.of("loss", AT), abs=1e-5)


def test_tensor_parallelism_without_a_pipeline_in_fp16(tmp_path):
    options = {"tp": 2, "has_a_pipeline": False, "fp16": True, "until": AT + 2}
    source, out = saved("bloom", 2, **options), tmp_path / "out"
    lrshim_cli("convert", source.folder / TAG, "-o", out / TAG)
    (out / "latest_universal").write_text(TAG)
    assert resumed(out, "bloom", 2, **options).of("loss") == source.unbroken.of("loss", AT)


def test_a_joined_run_keeps_its_slicing_through_further_conversions(tmp_path):
    source = megatron()
    lrshim_cli("convert", source.folder, "-o", tmp_path / "a")
    lrshim_cli("convert", tmp_path / "a", "--to", "deepspeed", "--carry", "-o", tmp_path / "b")
    for out in tmp_path.iterdir():
        entries = torch.load(out / TAG / "zero/2.mlp.dense_4h_to_h.weight/exp_avg.pt")
        assert entries["cat_dim"] == 1
        assert as_json("diff", source.folder, out, "--tensors")["same"]


def test_inspect_and_check_read_every_rank(tmp_path):
    source = megatron().folder
    assert "tensor parallelism 2 and pipeline parallelism 2" in " ".join(lrshim_cli("inspect", source).output.split())
    assert finding_codes(source) == []
    copy = shutil.copytree(source, tmp_path / "copy")
    last = copy / TAG / "zero_pp_rank_0_mp_rank_03_optim_states.pt"
    edit(last, lambda state: state["optimizer_state_dict"]["param_slice_mappings"][0].popitem())
    assert finding_codes(copy) == ["optimizer-incomplete"]


def as_hugging_face(source, folder, is_parallel):
    """What GPT-NeoX's weight converter makes of the layers' files."""
    sizes = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.GPTNeoXConfig(
        **sizes, intermediate_size=12, rotary_pct=0.0, use_parallel_residual=is_parallel
    )
    model, state = transformers.GPTNeoXForCausalLM(config), {}
    prefixes = {0: "gpt_neox.", 2: "gpt_neox.layers.0.", 3: "gpt_neox.layers.1.", 5: "gpt_neox.final_layer_", 6: ""}
    head = next(name for name, module in model.named_children() if module is model.get_output_embeddings())
    for index, prefix in prefixes.items():
        ranks = [torch.load(path) for path in sorted(source.folder.glob(f"{TAG}/layer_{index:02d}-*"))]
        for key in ranks[0]:
            slices, name = [rank[key] for rank in ranks], key.replace("word_embeddings", "embed_in")
            if key.endswith(("dense.bias", "4h_to_h.bias")):
                whole = sum(slices) if is_parallel else slices[0]
            else:
                whole = (
                    slices[0]
                    if "norm" in key
                    else torch.cat(slices, int(key.endswith(("dense.weight", "4h_to_h.weight"))))
                )
            state[prefix + name.replace("final_linear", head)] = whole
    model.load_state_dict(state)
    model.save_pretrained(folder)
    return folder


def in_trainer(source, weights, out, *flags):
    conversion = as_json(
        "convert", source.folder, "--to", "hf", "--into", weights, "-o", out, "--batch-size", 12, *flags
    )
    return moves.resumed("trainer", out, conversion, pretrained=out)


def test_gpt_neox_goes_on_in_trainer_from_converted_weights(tmp_path):
    source = saved("neox", 4, tp=2, pp=2)
    weights = as_hugging_face(source, tmp_path / "weights", is_parallel=False)
    source.assert_goes_on(in_trainer(source, weights, tmp_path / "out"))


def test_biases_that_gpt_neox_sums_over_its_ranks_move_only_if_that_is_accepted(tmp_path):
    source = saved("neox", 2, tp=2, gpt_j_residual=True)
    assert "--ignore summed-biases" in refusal("convert", source.folder, "-o", tmp_path / "no", "--batch-size", 12)
    weights = as_hugging_face(source, tmp_path / "weights", is_parallel=True)
    first, second, *_ = in_trainer(source, weights, tmp_path / "out", "--ignore", "summed-biases").of("loss")
    assert first == pytest.approx(source.unbroken[AT]["loss"], abs=1e-5)
    assert 1e-5 < abs(second - source.unbroken[AT + 1]["loss"]) < 1e-1
    copy = shutil.copytree(source.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("configs"))
    assert "YAML files" in refusal("convert", copy, "-o", tmp_path / "no", "--batch-size", 12)


def test_copies_that_drifted_apart_are_averaged_only_if_that_is_accepted(tmp_path):
    copy, name = shutil.copytree(megatron().folder, tmp_path / "copy"), "2.input_layernorm.weight"

    def drift(state):
        where = state["optimizer_state_dict"]["param_slice_mappings"][1][name]
        state["optimizer_state_dict"]["single_partition_of_fp32_groups"][1].data[where.start] += 0.5

    edit(copy / TAG / "zero_pp_rank_0_mp_rank_01_optim_states.pt", drift)
    assert f"different copies of {name}" in refusal("convert", copy, "-o", tmp_path / "no")
    lrshim_cli("convert", copy, "-o", tmp_path / "out", "--ignore", "replicas-differ")
    first = torch.load(copy / TAG / "layer_02-model_00-model_states.pt")["input_layernorm.weight"]
    mean = torch.load(tmp_path / "out" / TAG / "zero" / name / "fp32.pt")["param"]
    assert (mean - first).tolist() == pytest.approx([0.25] + [0] * 15, abs=1e-6)


def without_the_record(tag):
    for path in tag.glob("mp_rank_*"):
        edit(path, lambda state: state.pop("universal_checkpoint_info"))


def without_a_pattern(tag):
    for path in tag.glob("mp_rank_*"):
        edit(path, lambda state: state["universal_checkpoint_info"]["tp_replicated_parameter_patterns"].pop())


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (without_the_record, "Nothing shows how the tensor-parallel ranks slice tied_modules.embed.word_embeddings"),
        (without_a_pattern, "Nothing shows how the tensor-parallel ranks slice 2.mlp.dense_4h_to_h.bias"),
        (lambda tag: (tag / "layer_03-model_01-model_states.pt").unlink(), "This rank's file is missing"),
        (lambda tag: [path.unlink() for path in tag.glob("layer_03-*")], "No file has the weight 3."),
    ],
)
def test_slices_are_never_joined_by_a_guess(damage, words, tmp_path):
    copy = shutil.copytree(saved("script", 2, tp=2).folder, tmp_path / "copy")
    damage(copy / TAG)
    assert words in " ".join(refusal("convert", copy, "-o", tmp_path / "out", "--batch-size", 12).split())
