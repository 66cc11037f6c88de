"""The names of the files that Trainer and `save_pretrained` write."""

STATE, ARGUMENTS, SCHEDULER = "trainer_state.json", "training_args.bin", "scheduler.pt"
MODEL_CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
WEIGHTS_INDEX = "model.safetensors.index.json"
#: In the order that a resume prefers them.
WEIGHTS = (
    *("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin"),
    *(WEIGHTS_INDEX, "pytorch_model.bin.index.json"),
)
