"""The names of FSDP's files. A launch chooses between the whole and the sharded form, so a folder may have both."""

FULL_OPTIMIZER, SHARDED_OPTIMIZER = "optimizer.bin", "optimizer_0"
FULL_WEIGHTS, SHARDED_WEIGHTS = FSDP_WEIGHTS = "pytorch_model_fsdp.bin", "pytorch_model_fsdp_0"
