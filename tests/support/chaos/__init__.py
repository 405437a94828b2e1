"""Random SIGKILLs of a busy server and its workers, and an audit of what its clients and the outside world saw.

    PYTHONPATH=tests python -m support.chaos --kills 250 --seed 1

The seed fixes the jobs, the pauses and the kinds of kill. Where a kill lands is up to the scheduler.
"""
