"""verl's FSDP backend. Its Megatron backend steps Megatron's class by 1, which needs no scheduler here."""
