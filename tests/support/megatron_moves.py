"""A Llama and a GPT-2 in Megatron's own loop, with their weights as a converter moves them."""

import transformers

from loops import converter
from support import loops
from support.moves import AT, Saved

SETUP = """
    --num-layers 2 --hidden-size 16 --num-attention-heads 4 --ffn-hidden-size 24 --seq-length 5 --vocab-size 40
    --make-vocab-size-divisible-by 1 --clip-grad 0 --micro-batch-size 6
"""
RUN = """
    --global-batch-size 12 --lr 2e-2 --train-iters 14 --lr-warmup-iters 3 --lr-decay-style cosine --weight-decay 0.1
    --adam-beta1 0.8 --adam-beta2 0.95 --adam-eps 1e-6
"""
MODELS = {
    "llama": """
        --group-query-attention --num-query-groups 2 --swiglu --no-bias-swiglu-fusion --normalization RMSNorm
        --disable-bias-linear --position-embedding-type rope --untie-embeddings-and-output-weights
    """,
    "gpt2": "--no-bias-gelu-fusion",
}
FLAT = "--use-distributed-optimizer"
BUCKETS = f"{FLAT} --overlap-grad-reduce --ddp-bucket-size 1000"
TP, PP, TORCH = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2", "--ckpt-format torch"


def saved(model, flags="", ranks=1, release=loops.LATEST, run=RUN, at=AT):
    def train(folder):
        options = {"ranks": ranks, "release": release, "save_at": at, "tokens": 37, "gives": folder}
        made = loops.megatron(SETUP, run, MODELS[model], flags, "--save", folder, f"--save-interval {at}", **options)
        state = converter.out_of_megatron(folder, model == "llama")
        config = (
            transformers.LlamaConfig(**converter.LLAMA)
            if model == "llama"
            else transformers.GPT2Config(**converter.GPT2)
        )
        built = transformers.AutoModelForCausalLM.from_config(config).to(next(iter(state.values())).dtype)
        assert set(built.load_state_dict(state, strict=False).missing_keys) <= {"lm_head.weight"}
        built.save_pretrained(f"{folder}.weights")
        return made

    folder, unbroken = loops.once(train, "moves", model, flags, ranks, release, run, at)
    return Saved(folder, folder.with_suffix(".weights"), unbroken)


def converted(model, weights, folder, flags="", release=loops.LATEST):
    """A torch_dist checkpoint with nothing but these weights, as a converter makes one."""
    saving = ["--no-save-optim --no-save-rng --save-interval 1 --exit-interval 1 --save", folder]
    loops.megatron(SETUP, RUN, MODELS[model], flags, *saving, save_at=1, tokens=37, takes=weights, release=release)
    return folder


def in_megatron(model, folder, out, flags="", **options):
    """With Megatron's own padding of the vocabulary, unless the launch says otherwise."""
    setup = SETUP.replace("--make-vocab-size-divisible-by 1", "")
    return loops.megatron(setup, MODELS[model], flags, out["launch"], "--load", folder, tokens=37, **options)
