"""One command moves a run between Megatron and Trainer, and the real loop goes on with the same losses."""

import json

import pytest

import lrshim
from support import architectures, moves
from support.architectures import CONFIGS, LOOP, convert, resume_in_megatron, resume_in_trainer
from support.commands import refusal
from support.megatron_moves import FLAT, PP, TORCH, TP

pytestmark = pytest.mark.xdist_group("megatron")
EP = "--expert-model-parallel-size 2"


def assert_same_tensors(a, b, **options):
    difference = lrshim.diff(a, b, tensors=True, **options)
    assert difference.first_tensor is None and difference.tensors.equal > 30


@pytest.mark.parametrize("name", CONFIGS)
def test_from_trainer_to_megatron_and_back(name, tmp_path):
    source = architectures.in_trainer(name)
    convert(source.folder, "megatron", tmp_path / "there")
    source.assert_goes_on(resume_in_megatron(tmp_path / "there"))
    convert(tmp_path / "there", "transformers", tmp_path / "back")
    assert_same_tensors(source.folder, tmp_path / "back")
    configs = (json.loads((folder / "config.json").read_text()) for folder in (source.folder, tmp_path / "back"))
    assert next(configs) == next(configs)


@pytest.mark.parametrize("name", CONFIGS)
def test_from_megatron_to_trainer_and_back(name, tmp_path):
    source = architectures.in_megatron(name, FLAT)
    convert(source.folder, "transformers", tmp_path / "there")
    assert json.loads((tmp_path / "there/config.json").read_text())["model_type"] == CONFIGS[name]["model_type"]
    assert (tmp_path / "there/model.safetensors.index.json").exists()
    source.assert_goes_on(resume_in_trainer(tmp_path / "there"))
    convert(tmp_path / "there", "megatron", tmp_path / "back")
    assert_same_tensors(source.folder, tmp_path / "back")
    assert_same_tensors(source.folder, tmp_path / "there")


@pytest.mark.parametrize(
    ("name", "flags", "ranks"),
    [("llama3", f"{TP} {PP}", 4), ("qwen2", "--micro-batch-size 3", 2), ("qwen3_moe", EP, 2)],
)
def test_the_output_loads_at_another_parallelism(name, flags, ranks, tmp_path):
    source = architectures.in_trainer(name)
    convert(source.folder, "megatron", tmp_path / "out", *(["--expert-parallel", 2] if flags == EP else []))
    resumed = resume_in_megatron(tmp_path / "out", flags, ranks=ranks)
    source.assert_goes_on(resumed)


@pytest.mark.parametrize("release", ["0.17.1", "0.19.2"])
@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_earlier_releases_load_it(name, release, tmp_path):
    source = architectures.in_trainer(name)
    convert(source.folder, "megatron", tmp_path / "out", "--to-version", release)
    source.assert_goes_on(resume_in_megatron(tmp_path / "out", release=release))


@pytest.mark.parametrize(
    ("name", "flags", "ranks"),
    [
        ("llama2", f"{TORCH} {TP}", 2),
        ("llama3", f"{TORCH} {PP} {FLAT}", 2),
        ("mixtral", TORCH, 1),
        ("mixtral", f"{EP} {FLAT}", 2),
    ],
)
def test_from_any_of_megatrons_layouts(name, flags, ranks, tmp_path):
    source = architectures.in_megatron(name, flags, ranks)
    convert(source.folder, "transformers", tmp_path / "trainer")
    source.assert_goes_on(resume_in_trainer(tmp_path / "trainer"))
    # With no --to, the run stays in Megatron and loads on one rank.
    convert(source.folder, None, tmp_path / "same", *(["--expert-parallel", 1] if EP in flags else []))
    own = (architectures.COMMON, architectures.FLAGS[name])
    source.assert_goes_on(resume_in_megatron(tmp_path / "same", " ".join(own)))


@pytest.mark.parametrize(
    ("flags", "ranks"), [("", 1), (f"{TP} {PP}", 4), (TORCH, 1), ("--overlap-grad-reduce --ddp-bucket-size 500", 2)]
)
def test_equal_norm_weights_in_flat_buffers_get_their_own_moments(flags, ranks):
    early = f"--bf16 {FLAT} --lr 1e-5 {flags.replace(TORCH, '')}"
    flat = architectures.in_megatron("qwen3", f"{early} {flags}", ranks, at=2)
    named = architectures.in_megatron("qwen3", f"{early} --dist-ckpt-optim-fully-reshardable", ranks, at=2)
    assert_same_tensors(flat.folder, named.folder)


def test_an_early_bf16_run_whose_norm_weights_are_all_one(tmp_path):
    source = architectures.in_megatron("qwen3", f"--bf16 {FLAT} --lr 1e-5", at=2)
    convert(source.folder, "transformers", tmp_path / "there")
    convert(tmp_path / "there", "megatron", tmp_path / "back")
    assert_same_tensors(source.folder, tmp_path / "there")
    assert_same_tensors(source.folder, tmp_path / "back")
    assert resume_in_megatron(tmp_path / "back").of("loss")[0] == source.unbroken.of("loss")[2]


def test_rows_of_padding_stay_in_the_vocabulary(tmp_path):
    source = architectures.in_megatron("mistral", "--make-vocab-size-divisible-by 64")
    convert(source.folder, "transformers", tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["vocab_size"] == 64
    source.assert_goes_on(resume_in_trainer(tmp_path / "out"))


def _from_a_script(tmp_path, **options):
    source = moves.saved("own_file", config=CONFIGS["mistral"], **options)
    flags = ["--model", source.weights, "--model-order", "--batch-size", 12, *source.facts]
    return source, convert(source.folder, "megatron", tmp_path / "out", *flags)


def test_weight_decay_on_all_parameters(tmp_path):
    source, conversion = _from_a_script(tmp_path, one_group=True)
    assert conversion["launch"]["--rmsnorm-weight-decay-mult"] == 1
    saving = ["--clip-grad 0 --save-interval 7 --save", str(tmp_path / "later")]
    source.assert_goes_on(resume_in_megatron(tmp_path / "out", " ".join(saving), save_at=7))
    # What Megatron saves from there moves on with the same decay.
    convert(tmp_path / "later", "transformers", tmp_path / "back")
    losses = resume_in_trainer(tmp_path / "back").of("loss")
    assert losses == pytest.approx(source.unbroken.of("loss", 7), abs=1e-5)


def test_a_learning_rate_of_its_own_for_the_embeddings(tmp_path):
    source, conversion = _from_a_script(tmp_path, embedding_lr=5e-3)
    assert conversion["launch"]["--decoupled-lr"] == pytest.approx(5e-3)
    source.assert_goes_on(resume_in_megatron(tmp_path / "out", "--clip-grad 0"))
    convert(tmp_path / "out", "accelerate", tmp_path / "back")
    assert_same_tensors(tmp_path / "out", tmp_path / "back")


def test_the_embeddings_learning_rate_stays_on_other_ranks(tmp_path):
    source = architectures.in_megatron("mistral", f"{FLAT} --decoupled-lr 5e-3 --decoupled-min-lr 0")
    assert convert(source.folder, None, tmp_path / "out")["optimizer_state"] == "moved"
    own = f"{architectures.COMMON} {architectures.FLAGS['mistral']} {TP}"
    source.assert_goes_on(resume_in_megatron(tmp_path / "out", own, ranks=2))


def test_without_the_optimizer_the_first_loss_is_the_same(tmp_path):
    source = architectures.in_trainer("qwen3_moe")
    assert convert(source.folder, "megatron", tmp_path / "out", "--no-optimizer")["optimizer_state"] == "restarted"
    resumed = resume_in_megatron(tmp_path / "out")
    assert resumed.of("loss")[0] == pytest.approx(source.unbroken.of("loss", moves.AT)[0], abs=1e-5)
    assert source.gap(resumed) > 1e-3


def test_the_routers_loss_has_to_be_accepted(tmp_path):
    source = architectures.in_megatron("mixtral", "--moe-aux-loss-coeff 0.01")
    said = refusal("convert", source.folder, "--to", "transformers", "-o", tmp_path / "out")
    assert "auxiliary losses differ" in said and "--ignore router-loss" in said and not (tmp_path / "out").exists()
    convert(source.folder, "transformers", tmp_path / "out", "--ignore", "router-loss")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["output_router_logits"] and config["router_aux_loss_coef"] == pytest.approx(0.01)


class TestCheck:
    @pytest.fixture
    def out(self, tmp_path):
        folder = tmp_path / "out"
        convert(architectures.in_trainer("llama3").folder, "megatron", folder)
        return folder

    def findings(self, out, *flags, without=None, release="0.21.0"):
        own = [
            word
            for line in (out / "lrshim-megatron-flags.txt").read_text().splitlines()
            if line.split()[0] != without
            for word in line.split()
        ]
        command = ["python", "pretrain_gpt.py", *LOOP.split(), *own, *flags, "--load", out, "--save", out]
        return {finding.code: finding for finding in lrshim.check(out, command, to_version=release).findings}

    def test_the_written_flags_pass(self, out):
        assert self.findings(out) == {}

    @pytest.mark.parametrize(
        "flag", ["--rotary-base", "--use-rope-scaling", "--norm-epsilon", "--hidden-dropout", "--kv-channels"]
    )
    def test_a_flag_that_is_left_out(self, out, flag):
        assert flag in self.findings(out, without=flag)["model-changed"].fix

    @pytest.mark.parametrize(
        "flags", ["--rotary-interleaved", "--window-size 3,0", "--rotary-percent 0.5", "--qk-layernorm"]
    )
    def test_a_flag_that_is_added(self, out, flags):
        assert flags.split()[0] in self.findings(out, *flags.split())["model-changed"].fix

    def test_a_release_that_ignores_the_rope_scaling_factor(self, out, tmp_path):
        assert "0.20" in self.findings(out, release="0.19.2")["model-changed"].fix
        words = ["--to", "megatron", "--to-version", "0.19.2", "-o", tmp_path / "no"]
        assert "scaling factor is 4" in refusal("convert", architectures.in_trainer("llama3").folder, *words)
        old = architectures.in_megatron("llama3", release="0.19.2").folder
        assert "--ignore flag-ignored" in refusal("convert", old, "--to", "transformers", "-o", tmp_path / "no")

    def test_a_parallelism_that_forces_padding(self, out):
        assert "padding" in self.findings(out, "--tensor-model-parallel-size", "3")["model-changed"].cause
