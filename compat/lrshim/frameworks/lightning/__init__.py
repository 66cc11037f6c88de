"""Lightning has no schedulers of its own. It steps the module's scheduler once a step or once an epoch."""
