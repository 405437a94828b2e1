"""The smallest Flow there is."""

from crewai.flow.flow import Flow, start


def flow_of(body):
    """A Flow whose one step, which is not marked resumable, calls `body`."""

    class OneStep(Flow):
        @start()
        def work(self):
            return body()

    return OneStep
