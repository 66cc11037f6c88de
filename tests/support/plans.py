"""Plans a conversion without writing it."""

from lrshim.conversion import planning
from lrshim.conversion.template import open_template
from lrshim.reading import sources
from lrshim.run.overrides import NO_OVERRIDES


def plan_of(path, request):
    source = sources.open_source(path, NO_OVERRIDES)
    schedule = sources.resolve_schedule(source, NO_OVERRIDES)
    target = planning.prepare(source.checkpoint, open_template(request.path), request, NO_OVERRIDES)
    return planning.plan(schedule, source.checkpoint, target, NO_OVERRIDES).plan
