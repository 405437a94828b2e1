"""Every place where CrewAI would read a terminal parks the job, and goes on from a stored answer."""

import pytest
from crewai import LLM, Agent, Crew, Task
from crewai.flow import Flow, HumanFeedbackPending, and_, human_feedback, listen, or_, start
from crewai.hooks import register_before_tool_call_hook, unregister_before_tool_call_hook
from crewai.tools import tool

from crewledger.flows import Runtime
from crewledger.flows.model.errors import Conflict, InvalidRequest, UnknownId
from crewledger.flows.testing import ScriptedModel
from support.world import script


@pytest.fixture
def model(world):
    return LLM(model="openai/gpt-4o-mini", base_url=f"{world.url}/v1", api_key="none", max_retries=0)


def answer(runtime, job, feedback):
    return runtime.feedback(job.action_id, feedback, request_id=job.waiting_for[0]["request_id"])


def reviewed_crew(model, **options):
    agent = Agent(role="Writer", goal="Write", backstory="Careful.", llm=model)
    task = Task(description="{a}", expected_output="Text", agent=agent, human_input=True, **options)
    return Crew(agents=[agent], tasks=[task])


@pytest.mark.parametrize("async_execution", [False, True])
def test_a_task_is_revised_until_empty_feedback_accepts_it(world, model, tag, tmp_path, async_execution):
    with Runtime({"crew": lambda: reviewed_crew(model, async_execution=async_execution)}, tmp_path) as runtime:
        first = runtime.start("crew", {"a": script(tag)})
        assert (first.status, first.phase) == ("running", "awaiting_feedback")
        assert [entry["output"] for entry in first.waiting_for] == world.answers[tag]

        second = answer(runtime, first, "shorter")
        assert second.waiting_for[0]["request_id"] != first.waiting_for[0]["request_id"]
        done = answer(runtime, second, "")

    assert len(world.answers[tag]) == 2
    assert (done.status, done.output["raw"], done.usage.total_tokens) == ("completed", world.answers[tag][1], 30)


def test_an_answer_may_be_repeated_but_not_changed(model, tag, tmp_path):
    with Runtime({"crew": lambda: reviewed_crew(model)}, tmp_path) as runtime:
        job = runtime.start("crew", {"a": script(tag)})
        with pytest.raises(UnknownId):
            runtime.feedback(job.action_id, "", request_id="fb_other")
        done = answer(runtime, job, "")
        assert answer(runtime, job, "") == done
        with pytest.raises(Conflict, match="another answer"):
            answer(runtime, job, "no, shorter")


def test_a_reviewed_step_runs_once_and_empty_feedback_picks_no_route(model, tmp_path):
    drafts = []

    class Publishing(Flow):
        @start()
        @human_feedback("Publish this?", emit=["approved", "rejected"], llm=model)
        def draft(self):
            drafts.append("draft")
            return "the text"

        @listen("approved")
        def publish(self):
            return "published"

        @listen("rejected")
        def drop(self):
            return f"dropped {self.last_human_feedback.output}"

    with Runtime({"flow": Publishing}, tmp_path) as runtime:
        job = runtime.start("flow")
        [entry] = job.waiting_for
        assert (entry["step"], entry["message"], entry["output"]) == ("draft", "Publish this?", "the text")
        with pytest.raises(InvalidRequest, match="approved, rejected"):
            answer(runtime, job, " ")
        assert answer(runtime, job, "Rejected").output["raw"] == "dropped the text"
        assert drafts == ["draft"]


def test_an_option_picks_the_route_and_the_flow_gets_the_comment_alone_also_on_replay(tmp_path):
    class Rounds(Flow):
        @start()
        def begin(self):
            pass

        @listen(or_(begin, "again"))
        @human_feedback("Good?", emit=["again", "done"], llm=ScriptedModel("again"))
        def draft(self):
            return len(self.human_feedback_history)

        @listen("done")
        def finish(self):
            return repr([(each.outcome, each.feedback) for each in self.human_feedback_history])

    with Runtime({"flow": Rounds}, tmp_path) as runtime:
        job = runtime.start("flow")
        first = {"job_id": job.action_id, "request_id": job.waiting_for[0]["request_id"]}
        with pytest.raises(InvalidRequest, match="no option 'Done'; its options are again, done"):
            runtime.feedback(**first, option="Done")
        with pytest.raises(InvalidRequest, match="give feedback"):
            runtime.feedback(**first)
        for _ in range(2):
            runtime.feedback(**first, feedback="done", option="again")
        with pytest.raises(Conflict, match="another answer"):
            runtime.feedback(**first, feedback="done", option="done")
        runtime.feedback(job.action_id, "[done] is only text, which the model reads")
        said = [("again", "done"), ("again", "[done] is only text, which the model reads"), ("done", "")]
        assert runtime.feedback(job.action_id, option="done").output["raw"] == repr(said)


def test_a_provider_that_pauses_the_flow_is_told_once(tmp_path):
    told = []

    class Chat:
        def request_feedback(self, context, flow):
            told.append(context.message)
            raise HumanFeedbackPending(context=context)

    class Reviewing(Flow):
        @start()
        @human_feedback("Any remarks?", provider=Chat())
        def draft(self):
            return "the text"

        @listen(draft)
        def finish(self, result):
            return result.feedback

    with Runtime({"flow": Reviewing}, tmp_path) as runtime:
        assert answer(runtime, runtime.start("flow"), "none at all").output["raw"] == "none at all"
    assert told == ["Any remarks?"]


def test_a_step_asks_twice_and_its_changes_count_once(tmp_path):
    class Interview(Flow):
        @start()
        def greet(self):
            self.state["visits"] = self.state.get("visits", 0) + 1
            return [self.ask("Name?"), self.ask("Town?"), self.state["visits"]]

    with Runtime({"flow": Interview}, tmp_path) as runtime:
        job = runtime.start("flow")
        assert (job.waiting_for[0]["step"], job.waiting_for[0]["message"]) == ("greet", "Name?")
        assert answer(runtime, answer(runtime, job, "Ada"), "London").output["raw"] == '["Ada","London",1]'


def test_parallel_steps_each_get_their_own_answer(tmp_path):
    class Survey(Flow):
        @start()
        def colour(self):
            self.state["colour"] = self.ask("colour")

        @start()
        def shape(self):
            self.state["shape"] = self.ask("shape")

        @listen(and_(colour, shape))
        def report(self):
            return f"{self.state['colour']} {self.state['shape']}"

    asked = []
    with Runtime({"flow": Survey}, tmp_path) as runtime:
        job = runtime.start("flow")
        while job.waiting_for:
            asked.append(job.waiting_for[0]["message"])
            job = answer(runtime, job, asked[-1].upper())
    assert (sorted(asked), job.output["raw"]) == (["colour", "shape"], "COLOUR SHAPE")


def test_an_answer_is_not_used_for_another_question(tmp_path):
    (amount := tmp_path / "amount").write_text("5")

    class Paying(Flow):
        @start()
        def confirm(self):
            return self.ask(f"Pay {amount.read_text()}?")

    with Runtime({"flow": Paying}, tmp_path / "state", max_held_jobs=0) as runtime:
        job = runtime.start("flow")
        amount.write_text("500")
        job = answer(runtime, job, "yes")
    assert (job.phase, job.waiting_for[0]["message"]) == ("awaiting_feedback", "Pay 500?")


def test_a_question_whose_time_is_up_gets_none(tmp_path):
    class Impatient(Flow):
        @start()
        def offer(self):
            return [self.ask("Anyone?", timeout=0), self.ask("Now?", timeout=3600)]

    with Runtime({"flow": Impatient}, tmp_path) as runtime:
        job = runtime.start("flow")
        assert [entry["message"] for entry in job.waiting_for] == ["Now?"]
        assert answer(runtime, job, "yes").output["raw"] == '[null,"yes"]'


def test_a_crew_in_an_async_step_is_reviewed(world, model, tag, tmp_path):
    class Writing(Flow):
        @start()
        async def write(self):
            return (await reviewed_crew(model).akickoff({"a": script(tag)})).raw

    with Runtime({"flow": Writing}, tmp_path) as runtime:
        job = runtime.start("flow")
        assert (job.waiting_for[0]["step"], job.waiting_for[0]["task_name"]) == ("write", "task 1")
        assert [answer(runtime, answer(runtime, job, "shorter"), "").output["raw"]] == world.answers[tag][1:]


def test_a_model_reads_the_route_from_other_words_once(world, model, tag, tmp_path):
    drafts = []

    class Revising(Flow):
        @start()
        def begin(self):
            pass

        # "be brief" is the text that the scripted model gives for any schema.
        @listen(or_(begin, "be brief"))
        @human_feedback("Good?", emit=["be brief", "approved"], llm=model, default_outcome="approved")
        def draft(self):
            drafts.append(len(drafts))
            return f"draft {drafts[-1]}"

        @listen("approved")
        def publish(self):
            return [result.feedback for result in self.human_feedback_history]

    with Runtime({"flow": Revising}, tmp_path) as runtime:
        job = answer(runtime, runtime.start("flow"), script(tag))
        assert job.waiting_for[0]["output"] == "draft 1"
        assert answer(runtime, job, "").output["raw"] == f'["{script(tag)}",""]'
    assert (drafts, world.count[f"model:{tag}:0"]) == ([0, 1], 1)


def test_a_hook_asks_before_each_tool_call(world, model, tag, tmp_path):
    paid = []

    @tool("pay")
    def pay(name: str) -> str:
        """Pay someone."""
        paid.append(name)
        return "paid"

    def confirm(context):
        return context.request_human_input(f"Pay {context.tool_input['name']}?") == "yes"

    def paying():
        agent = Agent(role="Clerk", goal="Pay", backstory="Careful.", llm=model, tools=[pay])
        return Crew(agents=[agent], tasks=[Task(description="{a}", expected_output="Text", agent=agent)])

    register_before_tool_call_hook(confirm)
    try:
        with Runtime({"crew": paying}, tmp_path) as runtime:
            first = runtime.start("crew", {"a": script(tag, pay="ann,bob")})
            assert (first.waiting_for[0]["message"], paid) == ("Pay ann?", [])
            second = answer(runtime, first, "yes")
            assert (second.waiting_for[0]["message"], answer(runtime, second, "no").status) == ("Pay bob?", "completed")
    finally:
        unregister_before_tool_call_hook(confirm)
    assert (paid, world.count[f"model:{tag}:0"]) == (["ann"], 1)
