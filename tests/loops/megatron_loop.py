"""A pretrain_gpt.py for a tiny model. It takes Megatron's flags, and runs Megatron's `pretrain()`."""

import argparse
import functools
import os
import sys

import torch

from loops import converter, megatron_patch, no_gpu

megatron_patch.install()

import megatron.core.tokenizers.text  # noqa: E402, F401 - slow, so it is imported before any fork
from megatron.core import package_info, parallel_state  # noqa: E402
from megatron.core.enums import ModelType  # noqa: E402
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec  # noqa: E402
from megatron.core.utils import unwrap_model  # noqa: E402
from megatron.training import argument_utils, arguments, get_args, global_vars, pretrain, training  # noqa: E402

RELEASE = (package_info.MAJOR, package_info.MINOR)
BACKEND = "nccl" if no_gpu.HAS_GPU else "gloo"
MODEL = f"""
    --num-layers 1 --hidden-size 16 --num-attention-heads 2 --seq-length 8 --max-position-embeddings 8
    --tokenizer-type NullTokenizer --vocab-size 100 --mock-data --num-workers 0 --distributed-backend {BACKEND}
    --transformer-impl local --no-masked-softmax-fusion --no-gradient-accumulation-fusion --no-persist-layer-norm
    --no-rope-fusion --attention-dropout 0 --hidden-dropout 0 --log-interval 1 --eval-iters 0 --eval-interval 1000
"""

# Megatron reads its own source for the help texts, which is a third of a launch. This does it once, before any fork.
_factory = argument_utils.ArgumentGroupFactory
_read_help = functools.partial(_factory._get_field_docstrings, _factory.__new__(_factory))
_factory._get_field_docstrings = staticmethod(functools.cache(_read_help))
arguments.add_megatron_arguments(argparse.ArgumentParser())


class Tokens(torch.utils.data.Dataset):
    """Each sample is an arithmetic sequence of its own, so the loss shows the place in the data."""

    modulus, length = 97, 100_000
    #: If this is set, every sample has these tokens.
    text = None

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.text:
            return torch.tensor(self.text)
        return (7 * index + (1 + index % 5) * torch.arange(get_args().seq_length + 1)) % self.modulus


def datasets(sizes, vp_stage=None):
    return Tokens(), None, None


datasets.is_distributed = True


def model_provider(pre_process=True, post_process=True, config=None, **others):
    args = get_args()
    return GPTModel(
        config or arguments.core_transformer_config_from_args(args),
        get_gpt_layer_local_spec(args.num_experts, qk_layernorm=args.qk_layernorm, normalization=args.normalization),
        args.padded_vocab_size,
        args.max_position_embeddings,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        pre_process=pre_process,
        post_process=post_process,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        **others,
    )


def swap_the_import():
    """As if each of Megatron's own imports from its scheduler's module named lrshim.megatron."""
    import lrshim.megatron

    original = sys.modules["megatron.core.optimizer_param_scheduler"]
    own = {
        name: value for name, value in vars(original).items() if getattr(value, "__module__", "") == original.__name__
    }
    for module in [module for name, module in sys.modules.items() if name.startswith("megatron.")]:
        for name, value in own.items():
            if vars(module).get(name) is value:
                setattr(module, name, getattr(lrshim.megatron, name))


def run(request, updates):
    losses, train_step, save_checkpoint = [], training.train_step, training.save_checkpoint

    def loss_of(per_token):
        total, count = per_token.float().sum(), torch.tensor(per_token.numel(), dtype=torch.int).cuda()
        losses.append(total.item() / count.item())
        return total, count, {"lm loss": torch.stack([total.detach(), count])}

    def forward_step(batches, model):
        text = next(batches).cuda()
        tokens, length = text[:, :-1].contiguous(), text.shape[1] - 1
        mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1).cuda()
        positions = torch.arange(length).expand_as(tokens).cuda()
        return model(tokens, positions, mask, labels=text[:, 1:].contiguous()), loss_of

    def recorded_step(forward, batches, model, optimizer, scheduler, *others, **named):
        groups, position = optimizer.param_groups, scheduler.num_steps
        used = {key: [float(group[key]) for group in groups] for key in ("lr", "weight_decay")}
        used["betas"] = groups[0].get("betas")
        losses.clear()
        result = train_step(forward, batches, model, optimizer, scheduler, *others, **named)
        # `samples` is 0 for an update that the loss scaler skipped.
        loss = torch.tensor(sum(losses) / max(1, len(losses)), dtype=torch.float64).cuda()
        torch.distributed.all_reduce(loss, group=parallel_state.get_data_parallel_group())
        loss = loss.item() / parallel_state.get_data_parallel_world_size()
        updates.append({**used, "loss": loss, "samples": scheduler.num_steps - position})
        return result

    def save_once(iteration, *others, **named):
        # The folder stays as a job that was killed later would leave it, and the run goes on to its end.
        if iteration == request["save_at"]:
            model = unwrap_model(others[0] if others else named["model"])[0]
            if request.get("takes"):
                converter.into_megatron(model, request["takes"])
            if request.get("gives"):
                place = (
                    parallel_state.get_pipeline_model_parallel_rank(),
                    parallel_state.get_tensor_model_parallel_rank(),
                )
                if not parallel_state.get_data_parallel_rank():
                    torch.save(dict(model.named_parameters()), "{}.{}-{}".format(request["gives"], *place))
            save_checkpoint(iteration, *others, **named)

    training.train_step, Tokens.modulus = recorded_step, request["tokens"]
    Tokens.text, Tokens.length = request.get("text"), request.get("length", Tokens.length)
    if request["save_at"]:
        training.save_checkpoint = save_once
    if request["drop_in"]:
        swap_the_import()
    sys.argv = ["pretrain_gpt.py", *MODEL.split(), *request["flags"]]
    os.environ.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)  # importing ColossalAI sets it
    if not any("fsdp" in flag for flag in request["flags"]):  # FSDP refuses what tensor parallelism demands
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    store = torch.distributed.FileStore(request["store"], request["ranks"])
    torch.distributed.init_process_group(BACKEND, store=store, rank=request["rank"], world_size=request["ranks"])
    _pretrain(forward_step)


def _pretrain(forward_step):
    """Each release starts in its own way."""
    kind = ModelType.encoder_or_decoder
    if RELEASE < (0, 18):
        return pretrain(datasets, model_provider, kind, forward_step)
    args = arguments.parse_and_validate_args()
    if RELEASE < (0, 19):
        config = argument_utils.pretrain_cfg_container_from_args(args)
        return pretrain(config, datasets, model_provider, kind, forward_step)
    config = argument_utils.pretrain_cfg_container_from_args(args, argument_utils.gpt_config_from_args(args))
    if RELEASE >= (0, 20):
        global_vars.set_run_config(config)
    if RELEASE == (0, 20):
        global_vars.initialize_runtime_services(args, training=True)
        argument_utils.resolve_tokenizer_vocab_size(config, args.padded_vocab_size)
    return pretrain(config, datasets, kind, forward_step)
