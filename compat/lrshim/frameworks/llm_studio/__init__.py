"""H2O LLM Studio."""

from lrshim.frameworks.llm_studio.config import LAUNCH
from lrshim.frameworks.llm_studio.schedulers import SCHEDULERS
from lrshim.run.framework import Framework

FRAMEWORK = Framework(SCHEDULERS, (LAUNCH,), aliases=("llmstudio", "h2o"))
