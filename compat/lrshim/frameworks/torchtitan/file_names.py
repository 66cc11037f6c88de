"""The names in a folder that a conversion to torchtitan writes."""

#: The subfolders that have the `step-N` folders, and the config and tokenizer that the model came with.
STEPS, MODEL_FILES = "checkpoint", "huggingface"
#: The settings to launch with, and the Python module that puts them in a config.
SETTINGS, RECIPE = "lrshim-torchtitan-config.json", "lrshim_recipe.py"
#: The whole config of the latest launch, which the recipe has torchtitan save.
SAVED_JOB = "torchtitan-job.json"
