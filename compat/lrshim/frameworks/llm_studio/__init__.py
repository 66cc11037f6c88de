"""H2O LLM Studio."""

from lrshim.frameworks.llm_studio.config import LAUNCH
from lrshim.frameworks.llm_studio.schedulers import CONSTANT, COSINE, LINEAR
from lrshim.run.framework import Framework

FRAMEWORK = Framework((CONSTANT, LINEAR, COSINE), (LAUNCH,), aliases=("llmstudio", "h2o"))
