"""Pipelines, preemption and drafts at the real scheduler. The scripted worker checks each mask."""

import os

import pytest

from guiderail.deployments.claims import Claim
from guiderail.deployments.engine.core import draft_rows
from guiderail.deployments.engine.core.grammar_drafts import GrammarDrafter
from tests.support.checkpoints import tiny_glm
from tests.support.driven_scheduler import driven_core
from tests.support.engines import WEATHER
from tests.support.grammars import call_text, chat, tool
from tests.support.model_files import family_of

MTP = {"method": "mtp", "num_speculative_tokens": 3}
NOTES = {"properties": {"text": {"type": "string"}, "tags": {"type": "array"}}}
PROSE = "The tide turns at six, so the boat must leave well before that. " * 3


def turn(reasoning=PROSE):
    family = family_of(tiny_glm())
    tools = tool(WEATHER, "get_current_weather"), tool(NOTES, "note")
    constraint = family.constraint(chat(*tools, thinking=True, tool_choice="required"), "full")
    calls = [
        call_text("glm47", "note", [("tags", ['a "b"', {"c": PROSE[:30]}]), ("text", reasoning)]),
        call_text("glm47", "get_current_weather", [("city", "Zürich"), ("unit", "kelvin")]),
    ]
    text = f"{reasoning}</think>{''.join(calls)}<|observation|>"
    return constraint, family.vocabulary.encode_markup(text)


@pytest.mark.parametrize(
    ("stages", "given"),
    [
        (1, {}),
        (4, {}),
        (1, {"speculative": MTP}),
        (2, {"speculative": MTP}),
        (1, {"speculative": MTP, "grammar_drafts": True}),
        (1, {"grammar_drafts": True}),
    ],
)
def test_every_turn_is_whole_through_pipelines_preemption_and_resumes(stages, given):
    constraint, script = turn()
    engine = {"max_num_seqs": 8, "max_num_batched_tokens": 96}
    with driven_core(tiny_glm(), stages=stages, blocks=20, engine=engine, **given) as core:
        for number in range(12):
            core.add(constraint, script, written=number * len(script) // 13)
        core.run()
    assert list(core.outputs.values()) == [script] * 12
    assert list(core.finished.values()) == ["stop"] * 12
    assert core.worker.counts["preempted"] > 0
    assert (core.drafts["kept"] > 0) == bool(given)


@pytest.mark.parametrize(
    ("stages", "places", "blocks", "given"),
    [
        (1, 3, 4096, {}),
        (4, 3, 4096, {}),
        (1, 8, 20, {}),
        (1, 3, 4096, {"speculative": MTP, "grammar_drafts": True}),
    ],
)
def test_a_flood_is_paused_for_other_tenants_and_stays_whole(stages, places, blocks, given):
    (constraint, script), (_, short) = turn(), turn("Hm.")
    engine = {"max_num_seqs": places}
    with driven_core(tiny_glm(), stages=stages, blocks=blocks, engine=engine, **given) as core:
        for _ in range(6):
            core.add(constraint, script, written=len(script) // 3, claim=Claim("flood"))
        core.run(until=lambda: len(core.outputs["request-0"]) > len(script) // 2)
        before = len(core.outputs["request-0"])
        core.add(constraint, short, written=len(short) // 2, claim=Claim("other"))
        core.run(until=lambda: len(core.outputs["request-6"]) > len(short) // 2)
        assert len(core.outputs["request-0"]) - before < 30 and not core.finished
        core.run()
    assert list(core.outputs.values()) == [script] * 6 + [short]
    assert core.worker.counts["preempted"] > 0


def test_a_draft_that_the_grammar_refuses_is_not_counted():
    family = family_of(tiny_glm())
    forced = chat(tool({"properties": {}}, "stop"), tool_choice="required")
    script = family.vocabulary.encode_markup("<tool_call>stop</tool_call><|observation|>")
    with driven_core(tiny_glm(), speculative=MTP, accuracy=0) as core:
        core.add(family.constraint(forced, "full"), script)
        core.run()
    assert core.worker.counts["slots"] > 0
    assert core.drafts["all"] == 0


def test_free_text_is_not_widened_and_rows_are_built_once(monkeypatch):
    built, build = [], GrammarDrafter.after_each_choice
    monkeypatch.setattr(
        GrammarDrafter, "after_each_choice", lambda *given: built.append(1) or build(*given)
    )

    def slots_and_builds(reasoning):
        core.worker.counts.clear()
        built.clear()
        core.add(*turn(reasoning))
        core.run()
        return core.worker.counts["slots"], len(built)

    with driven_core(tiny_glm(), grammar_drafts=True) as core:
        slots, builds = slots_and_builds(PROSE)
        assert slots > 0 < builds
        assert slots_and_builds(PROSE * 3) == (slots, 0)


def test_a_step_builds_a_bounded_number_of_rows(monkeypatch):
    monkeypatch.setattr(draft_rows, "_NEW_ROWS_A_STEP", 0)
    with driven_core(tiny_glm(), grammar_drafts=True) as core:
        core.add(*turn())
        core.run()
    assert (core.worker.counts["slots"], *core.finished.values()) == (0, "stop")


def test_a_resumed_turn_starts_before_those_that_wait():
    with driven_core(tiny_glm(), engine={"max_num_seqs": 1}) as core:
        for priority in (0, 0, -1):
            core.add(*turn("Hm."), priority=priority)
        core.run()
    assert list(core.finished) == ["request-2", "request-0", "request-1"]


def test_a_grammar_is_compiled_at_a_lower_priority_than_the_steps():
    with driven_core(tiny_glm()) as core:
        compiling = core.scheduler.structured_output_manager.executor.submit(os.nice, 0)
        assert compiling.result() == min(os.nice(0) + 10, 19)
