"""Megatron's experts in rank files, and the recorded checkpoints of Megatron-Bridge's and NeMo 2's own loops."""

import json
import shutil
import tarfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from safetensors.torch import load_file

from support import architectures
from support.architectures import convert, resume_in_megatron, resume_in_trainer
from support.commands import TESTS, as_json, finding_codes, refusal
from support.loops import Trained
from support.megatron_moves import FLAT, PP, TORCH, TP
from support.moves import Saved

pytestmark = pytest.mark.xdist_group("moves")
EP = "--expert-model-parallel-size 2"
WHOLE_EXPERTS = "--expert-tensor-parallel-size 1"


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        (f"{TORCH} {FLAT} {PP}", 4),
        (f"{FLAT} --dist-ckpt-optim-fully-reshardable", 2),
    ],
)
def test_experts_that_are_split_over_ranks(flags, ranks, tmp_path):
    source = architectures.in_megatron("mixtral", f"{EP} {flags}", ranks)
    convert(source.folder, "transformers", tmp_path / "out")
    source.assert_goes_on(resume_in_trainer(tmp_path / "out"))


@pytest.mark.parametrize(("flags", "ranks"), [(f"{TORCH} {FLAT}", 4), (f"{TORCH} {WHOLE_EXPERTS}", 2)])
def test_experts_beside_tensor_parallelism(flags, ranks, tmp_path):
    """Sequence parallelism needs an even length, so the run goes through transformers and back."""
    source = architectures.in_megatron("mixtral", f"{EP} {TP} --sequence-parallel --seq-length 4 {flags}", ranks)
    convert(source.folder, "transformers", tmp_path / "there")
    convert(tmp_path / "there", "megatron", tmp_path / "back")
    source.assert_goes_on(resume_in_megatron(tmp_path / "back", "--seq-length 4"))


def test_rank_files_of_experts_become_a_checkpoint_for_any_expert_parallelism(tmp_path):
    source = architectures.in_megatron("mixtral", f"{EP} {TORCH}", 2)
    assert finding_codes(source.folder) == []
    convert(source.folder, None, tmp_path / "out", "--expert-parallel", 1)
    source.assert_goes_on(
        resume_in_megatron(tmp_path / "out", f"{architectures.COMMON} {architectures.FLAGS['mixtral']}")
    )
    copy = shutil.copytree(source.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("mp_rank_00_001"))
    assert "mp_rank_00_001" in refusal("convert", copy, "--to", "transformers", "-o", tmp_path / "no")


def recorded(name, folder):
    """What tests/tools/record_bridge.py or record_nemo.py has saved."""
    with tarfile.open(TESTS / f"data/nvidia-trainers/{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return Saved(folder / "checkpoint", folder, Trained(json.loads((folder / "unbroken.json").read_text())))


@pytest.mark.parametrize("name", ["bridge-llama", "nemo-llama"])
def test_bridge_and_nemo_move_whole(name, tmp_path):
    source = recorded(name, tmp_path)
    convert(source.folder, "transformers", tmp_path / "out")
    source.assert_goes_on(resume_in_trainer(tmp_path / "out"))
    assert as_json("diff", source.folder, tmp_path / "out", "--tensors")["same"]


def test_a_config_that_saves_no_activation_moves_once_that_is_added(tmp_path):
    source = recorded("bridge-experts", tmp_path)
    assert "lacks activation_func" in refusal("convert", source.folder, "--to", "transformers", "-o", tmp_path / "no")
    path = source.folder / "run_config.yaml"
    added = "\nmodel:\n  activation_func: {_target_: torch.nn.functional.silu}\n"
    path.write_text(path.read_text().replace("\nmodel:\n", added))
    convert(source.folder, "transformers", tmp_path / "out")
    source.assert_goes_on(resume_in_trainer(tmp_path / "out"))


def test_nemo_in_bf16_gives_its_master_weights(tmp_path):
    source = recorded("nemo-bf16", tmp_path)
    assert convert(source.folder, "transformers", tmp_path / "out")["launch"]["bf16"] is True
    assert as_json("diff", source.folder, tmp_path / "out", "--tensors")["same"]
    weights = load_file(tmp_path / "out/model-00001-of-00001.safetensors")["transformer.wte.weight"]
    master = {"optimizer.state.fp32_param.module.embedding.word_embeddings.weight": torch.empty(1, 1, 320)}
    dcp.load(master, checkpoint_id=source.folder / "weights", no_dist=True)
    assert torch.equal(weights.flatten(), next(iter(master.values())).flatten())


def test_nemo_goes_on_in_megatron(tmp_path):
    source = recorded("nemo-llama", tmp_path)
    convert(source.folder, "megatron", tmp_path / "out")
    sizes = "--num-layers 2 --hidden-size 8 --num-attention-heads 2 --ffn-hidden-size 12 --num-query-groups 1"
    model = f"{architectures.FLAGS['mistral'].replace('--window-size 2,0', '')} {sizes}"
    resumed = resume_in_megatron(tmp_path / "out", f"{model} --use-rope-scaling --rope-scaling-factor 4")
    source.assert_goes_on(resumed)


BRIDGE, NEMO = "run_config.yaml", "context/model.yaml"


@pytest.mark.parametrize(
    ("file", "keys", "value", "named"),
    [
        (BRIDGE, "model._target_", "megatron.bridge.models.gemma.gemma_provider.GemmaModelProvider", "GemmaModel"),
        (BRIDGE, "model.softmax_scale", 0.1, "softmax_scale"),
        (BRIDGE, "model.rotary_percent", 0.5, "rotary_percent"),
        (BRIDGE, "model.seq_len_interpolation_factor", 2, "seq_len_interpolation_factor"),
        (BRIDGE, "model.activation_func._target_", "torch._C._nn.gelu", "activation_func"),
        (BRIDGE, "model.transformer_layer_spec._target_", "__main__.my_layers", "my_layers"),
        (BRIDGE, "optimizer_config_override_provider._target_", "__main__.MyGroups", "MyGroups"),
        (NEMO, "config._target_", "nemo.collections.llm.gpt.model.llama.Llama4Config", "Llama4Config"),
        (NEMO, "config.old_context_len", 4096, "old_context_len"),
        (NEMO, "optim.no_weight_decay_cond", {"_target_": "__main__.rule"}, "no_weight_decay_cond"),
    ],
)
def test_a_setting_that_would_not_move_is_refused_by_name(file, keys, value, named, tmp_path):
    folder = recorded("bridge-llama" if file == BRIDGE else "nemo-llama", tmp_path).folder
    holder = config = yaml.load((folder / file).read_text(), yaml.CSafeLoader)
    *sections, key = keys.split(".")
    for section in sections:
        holder = holder[section]
    holder[key] = value
    (folder / file).write_text(yaml.dump(config, Dumper=yaml.CSafeDumper))
    assert named in refusal("convert", folder, "--to", "transformers", "-o", tmp_path / "out")
