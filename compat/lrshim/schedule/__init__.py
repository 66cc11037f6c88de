"""Learning-rate schedules as pure data and arithmetic: curves, clocks and the State.

A curve gives a value at each position of the scheduler's counter. That counter is measured in scheduler steps, which
may be optimizer steps, samples or epochs. A clock says how far the counter moves in one optimizer step. A State holds a
curve for each parameter group, a clock and the current position.
"""
