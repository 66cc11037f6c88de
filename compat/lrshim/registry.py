"""The index of what each framework provides, and of the marks by which lrshim can tell which framework to import.

An entry such as "megatron.reader:MegatronReader" names a module of `lrshim.frameworks` and a name in that module. The
module is imported only when its marks are present. The marks are never the whole rule: the framework's own code
decides.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any, NamedTuple


def load(entry: str) -> Any:
    module, _, name = entry.partition(":")
    return getattr(import_module(f"lrshim.frameworks.{module}"), name)


def names(entry: str, instance: object) -> bool:
    """True if an entry names the class of an instance. Nothing is imported."""
    return f"lrshim.frameworks.{entry}" == f"{type(instance).__module__}:{type(instance).__name__}"


class Framework(NamedTuple):
    #: Every state that its schedulers save has at least one of these keys. None if the framework has no schedulers.
    state_keys: tuple[str, ...] | None = None
    #: Other spellings of its name.
    aliases: tuple[str, ...] = ()
    #: For a training loop with no schedulers of its own: the frameworks whose schedulers the loop is given.
    takes_schedulers_of: tuple[str, ...] = ()
    #: True for such a loop if it has a checkpoint format that `--to` can ask for.
    is_a_loop: bool = False
    #: The module from which a script imports its schedulers. If that is empty, a script uses lrshim's drop-ins.
    module: str = ""


_TORCH_KEYS = ("last_epoch", "base_lrs", "_schedulers", "_schedule_phases", "step_ratio", "T_0")
_LAMBDA_KEYS = ("lr_lambdas", "last_epoch")
_ANNEALING_KEYS = ("num_iters", "decay_style", "decay_steps")

#: A framework that has schedulers lists them in `NAME.schedulers:SCHEDULERS`, in the order that exports prefer them.
FRAMEWORKS = {
    "olmo_core": Framework((), ("olmo",)),
    "torchtitan": Framework(_LAMBDA_KEYS, ("titan",)),
    "automodel": Framework(),
    "verl": Framework(_LAMBDA_KEYS),
    "neox": Framework(_ANNEALING_KEYS, ("gpt_neox",)),
    "ms_swift": Framework(),
    "llama_factory": Framework(),
    "axolotl": Framework(),
    "deepspeed": Framework(("last_batch_iteration",), ("ds",), module="deepspeed.runtime.lr_schedules"),
    "llm_studio": Framework(_LAMBDA_KEYS, ("llmstudio", "h2o")),
    "epoch": Framework(("warmup_epochs",), ("mae",)),
    "cpm": Framework(("_start_lr",)),
    "megatron": Framework(
        (*_ANNEALING_KEYS, "lr_decay_steps", "lr_decay_style", "num_tokens"), ("mcore", "megatron_core")
    ),
    "transformers": Framework(
        _LAMBDA_KEYS, ("hf", "huggingface", "trainer", "accelerate"), module="transformers.optimization"
    ),
    "bmtrain": Framework(("num_iter", "end_iter"), ("bmt",), module="bmtrain.lr_scheduler"),
    "colossalai": Framework((*_TORCH_KEYS, *_ANNEALING_KEYS, "after_scheduler_type"), ("colossal",)),
    "diffusers": Framework(_LAMBDA_KEYS, module="diffusers.optimization"),
    "pixart": Framework(_LAMBDA_KEYS),
    "torch": Framework(_TORCH_KEYS, ("pytorch",), module="torch.optim.lr_scheduler"),
    "accelerate": Framework(is_a_loop=True),
    "lightning": Framework(None, ("pytorch_lightning", "pl"), ("torch", "transformers"), is_a_loop=True),
    "nemo": Framework(("decay_steps",)),
}
#: The commonest values of --to, for the help.
COMMON_TARGETS = "megatron, transformers, deepspeed, torchtitan, accelerate, lightning, colossalai, bmtrain, torch"


class UnreadableScheduler(NamedTuple):
    """A scheduler whose curve lrshim cannot know from its state."""

    framework: str
    #: Its class and factory names, in lower case.
    names: tuple[str, ...]
    description: str
    follows_a_metric: bool = False
    #: A key that only this scheduler's state has.
    state_key: str = ""


_PLATEAU = "ReduceLROnPlateau, driven by a metric"
UNREADABLE_SCHEDULERS = (
    UnreadableScheduler(
        "transformers", ("greedy", "get_greedy_schedule"), "GreedyLR, driven by a metric", True, "num_good_epochs"
    ),
    UnreadableScheduler("torch", ("reducelronplateau",), _PLATEAU, True, "num_bad_epochs"),
    UnreadableScheduler("torch", ("lambdalr", "multiplicativelr"), "an arbitrary function"),
    UnreadableScheduler("transformers", ("reduce_lr_on_plateau", "get_reduce_on_plateau_schedule"), _PLATEAU, True),
    UnreadableScheduler(
        "transformers", ("adafactorschedule", "get_adafactor_schedule"), "Adafactor's, set by the optimizer"
    ),
    UnreadableScheduler("deepspeed", ("lrrangetest",), "LRRangeTest, a range test"),
)

#: Each `LaunchKind`, the most distinctive first, with keys of which its configs have at least one.
LAUNCH_KINDS: dict[str, tuple[str, ...]] = {
    "olmo_core.config:LAUNCH": ("train_module",),
    "torchtitan.config:LAUNCH": ("job", "training"),
    "automodel.config:LAUNCH": ("step_scheduler",),
    "verl.config:LAUNCH": ("actor_rollout_ref", "trainer"),
    "neox.config:LAUNCH": ("optimizer.params.lr",),
    "ms_swift:MEGATRON_LAUNCH": ("tuner_type", "train_type", "dataset"),
    "ms_swift:TRAINER_LAUNCH": ("tuner_type", "train_type", "dataset"),
    "llama_factory:LAUNCH": ("finetuning_type", "stage"),
    "axolotl:LAUNCH": ("base_model", "lr_scheduler"),
    "deepspeed.config:WITH_A_SCHEDULER": ("scheduler.type",),
    "llm_studio.config:LAUNCH": ("training",),
    "epoch.config:LAUNCH": ("warmup_epochs",),
    "cpm.config:LAUNCH": ("warmup_iters", "drop_iters", "resume_no_optimze", "lr_end_restart"),
    "megatron.config:LAUNCH": (
        *("lr_decay_style", "lr_decay_iters", "lr_warmup_iters", "train_iters", "train_samples"),
        *("global_batch_size", "scheduler", "train"),
    ),
    "transformers.config:LAUNCH": (
        *("learning_rate", "lr_scheduler_type", "max_steps"),
        *("per_device_train_batch_size", "num_train_epochs"),
    ),
    # Any launch may name a DeepSpeed config, so this kind has no marks and comes last.
    "deepspeed.config:ANY_CONFIG": (),
}


class FormatEntry(NamedTuple):
    """A checkpoint format: its marks, its one reader and its one writer."""

    reader: str
    #: "" if the plain `CheckpointWriter` can rewrite the format.
    writer: str = ""
    #: Glob patterns, of which a folder in this format matches at least one.
    folder_marks: tuple[str, ...] = ()
    #: A regular expression for the name of a single file that stands for a checkpoint in this format.
    file_mark: str = ""
    #: True for a format that many folders fit. Such a format is tried only if a folder has no numbered checkpoints.
    is_last_resort: bool = False


_TRAINER_WRITER, _SCRIPT_WRITER = "transformers.writer:TrainerWriter", "torch.writer:ScriptWriter"
_DEEPSPEED_WRITER = "deepspeed.writer:DeepSpeedWriter"
#: In the order in which they are tried.
CHECKPOINT_FORMATS = (
    FormatEntry(
        "transformers.reader:TrainerReader",
        _TRAINER_WRITER,
        ("trainer_state.json", "training_args.bin"),
        file_mark=r"(?!.*\.(pt|pth|bin|ckpt)$).*",
    ),
    FormatEntry("accelerate.reader:AccelerateReader", "accelerate.writer:AccelerateWriter", ("scheduler.bin",)),
    FormatEntry(
        "deepspeed.reader:DeepSpeedReader",
        _DEEPSPEED_WRITER,
        ("latest", "latest_universal", "*_states.pt", "zero", "*/*_states.pt", "*/zero"),
    ),
    # Before Megatron, whose tracker file has the same name.
    FormatEntry("verl.reader:VerlReader", "", ("*_world_size_*", "actor/*_world_size_*", "global_step_*")),
    FormatEntry(
        "megatron.reader:MegatronReader",
        "megatron.writer:MegatronWriter",
        ("latest_checkpointed_iteration.txt", "latest_train_state.pt", "mp_rank_*", "common.pt", ".metadata"),
    ),
    FormatEntry("nemo.reader:NemoReader", "", ("context/model.yaml",)),
    FormatEntry("olmo_core.reader:OlmoReader", "olmo_core.writer:OlmoWriter", ("train/rank0.pt",)),
    FormatEntry("automodel.reader:AutomodelReader", "", ("config.yaml",)),
    FormatEntry("torchtitan.reader:TitanReader", "torchtitan.writer:TitanWriter", (".metadata",)),
    FormatEntry("lightning.reader:LightningReader", "lightning.writer:LightningWriter", file_mark=r".*\.ckpt"),
    FormatEntry(
        "transformers.reader:PretrainedReader",
        _TRAINER_WRITER,
        ("config.json", "adapter_config.json"),
        is_last_resort=True,
    ),
    FormatEntry("torch.reader:ScriptFileReader", _SCRIPT_WRITER, file_mark=".*", is_last_resort=True),
    FormatEntry("torch.reader:ScriptFolderReader", _SCRIPT_WRITER, ("*", ".metadata"), ".*", is_last_resort=True),
)

#: Names the class with which a script loads an optimizer's state.
OPTIMIZER_CLASS = "torch.new_files:class_of"
#: What --layout takes.
LAYOUTS = ("plain", "deepspeed", "fsdp", "accelerate")
#: Other spellings of a layout, and the framework that a layout means when --to is left out.
LAYOUT_ALIASES, FRAMEWORK_OF_LAYOUT = {"trainer": "plain"}, {"plain": "transformers"}
#: The writer of a new checkpoint, by the framework of --to and by --layout or the loop of --to. "*" is any other
#: framework, and None means that the framework's loop does not load the layout.
NEW_CHECKPOINT_WRITERS: dict[tuple[str, str], str | None] = {
    ("transformers", ""): _TRAINER_WRITER,
    ("transformers", "plain"): _TRAINER_WRITER,
    ("transformers", "fsdp"): _TRAINER_WRITER,
    ("transformers", "deepspeed"): _TRAINER_WRITER,
    ("deepspeed", ""): _DEEPSPEED_WRITER,
    ("deepspeed", "fsdp"): None,
    ("deepspeed", "accelerate"): None,
    ("megatron", ""): "megatron.writer:MegatronWriter",
    ("megatron", "fsdp"): None,
    ("megatron", "accelerate"): None,
    ("torchtitan", ""): "torchtitan.writer:TitanWriter",
    ("torchtitan", "fsdp"): None,
    ("torchtitan", "deepspeed"): None,
    ("torchtitan", "accelerate"): None,
    ("colossalai", ""): "colossalai.writer:BoosterWriter",
    ("bmtrain", ""): "bmtrain.writer:BmtrainWriter",
    ("*", ""): _SCRIPT_WRITER,
    ("*", "plain"): None,
    ("*", "lightning"): "lightning.writer:LightningWriter",
    ("*", "fsdp"): "torch.fsdp:FsdpWriter",
    ("*", "deepspeed"): _DEEPSPEED_WRITER,
    ("*", "accelerate"): "accelerate.writer:AccelerateWriter",
}


class OptimizerFilesEntry(NamedTuple):
    """A way to keep an optimizer's state in files, which several checkpoint formats can share."""

    files: str
    #: A regular expression for the end of the path of the file that has the optimizer's groups.
    path_mark: str = ""
    #: The writer that takes over when other state moves in, if these files cannot be changed in place.
    writer: str = ""


#: In the order in which they are tried.
OPTIMIZER_FILES = (
    OptimizerFilesEntry("deepspeed.zero:EngineFiles", r"_states\.pt|optimizer_state\.pt", _DEEPSPEED_WRITER),
    OptimizerFilesEntry("colossalai.optimizer:SafetensorsFile", r"\.safetensors"),
    OptimizerFilesEntry("bmtrain.optimizer:RankFiles"),
    OptimizerFilesEntry("colossalai.optimizer:ShardFiles", r"optim_group(\..+)?\.bin"),
    OptimizerFilesEntry("torch.optimizer:DistributedFiles"),
    OptimizerFilesEntry("colossalai.optimizer:GatheredFile"),
    OptimizerFilesEntry("torch.optimizer:StateDictFile"),
)

#: The names under which frameworks save weights, in the order that a resume prefers them.
WEIGHT_FILES = ("torch.file_names:FSDP_WEIGHTS", "transformers.file_names:WEIGHTS", "automodel.file_names:WEIGHTS")
#: The names of forms of one set of weights, between which the launch chooses.
WEIGHT_FORMS = "torch.file_names:FSDP_WEIGHTS"
#: Finds the model that a folder's config describes.
MODEL_IN_FOLDER = "transformers.model:at"
#: For a script's module, which has no settings of its own: the config from which it is usually built.
MODEL_FOLDER, MODEL_FILES = "transformers.model_files:find_folder", "transformers.model_files:list_files"
MODEL_CONFIG_EDITS = "transformers.model_files:config_edits"
READ_DECLARED_MODEL, DECLARE_MODEL = "transformers.model_config:in_folder", "transformers.model_config:declare"
ADAPTER_CONFIG = "transformers.file_names:ADAPTER_CONFIG"
#: Tells how often a wrapper around a live scheduler steps that scheduler.
STEPS_OF_WRAPPER = "accelerate.wrapper:scheduler_steps_per_call"

#: What --data-order takes: each loader's fields of a SampleOrder.
_BY_ACCELERATE = {"shuffle": "seeded", "padding": "to batches", "steps_span_epochs": False}
DATA_ORDERS: dict[str, dict[str, Any]] = {
    "sequential": {"shuffle": "sequential", "padding": "to ranks"},
    "distributed": {"shuffle": "seeded", "padding": "to ranks"},
    "trainer": _BY_ACCELERATE,
    "accelerate": _BY_ACCELERATE,
}
PERMUTATION = "torch.permutation:permutation"

#: Reads the lines that a training loop prints.
PRINTED_LOG = "megatron.log:read_lines"
#: The log files that a checkpoint's folder can have, the preferred one first, each with its reader.
LOG_FILES = {"trainer_state.json": "transformers.log:read_log", "trainer_log.jsonl": "llama_factory:read_log"}
