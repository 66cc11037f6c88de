"""The list of the schedulers that torch itself ships."""

from lrshim.frameworks.torch.closed_form import PLAIN
from lrshim.frameworks.torch.combined import CHAINED, SEQUENTIAL
from lrshim.frameworks.torch.cycles import CYCLIC, ONE_CYCLE, WARM_RESTARTS

SCHEDULERS = (*PLAIN, SEQUENTIAL, WARM_RESTARTS, ONE_CYCLE, CYCLIC, CHAINED)
