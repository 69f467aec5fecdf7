import pytest

from guiderail.deployments.engine.config.vllm_arguments import EngineConfigError, engine_arguments
from guiderail.deployments.engine.speculation import Algorithm
from guiderail.deployments.engine.speculation.algorithms import BUILT_INS, BuiltIn
from guiderail.deployments.engine.speculation.registry import ENTRY_POINT_GROUP, Registry
from guiderail.deployments.settings import EngineSettings
from tests.support.plugins import entry_points_installed, example_plugin_installed


class Complete(Algorithm):
    def speculative_config(self, options):
        return {}


def speculative_config(**speculative):
    settings = EngineSettings(source="org/model", speculative=speculative)
    return engine_arguments(settings, "gpu")["speculative_config"]


def test_built_ins_and_plugins_answer_the_same_questions(tmp_path):
    registry = Registry()
    questions = registry.required_methods - {"speculative_config"}
    assert all(question.startswith(("is_", "supports_")) for question in questions)
    with example_plugin_installed(tmp_path):
        algorithms = {name: registry.find(name) for name in (*registry.reserved_names, "bigram")}
    kinds = {}
    for name, algorithm in algorithms.items():
        answers = {question: getattr(algorithm, question)() for question in questions}
        assert all(isinstance(answer, bool) for answer in answers.values())
        kinds[name] = [asked for asked, yes in answers.items() if yes and asked.startswith("is_")]
    assert kinds == {
        "mtp": ["is_mtp"],
        "nextn": ["is_mtp"],
        "dspark": ["is_dspark"],
        "eagle": ["is_eagle"],
        "eagle3": ["is_eagle"],
        "draft_model": ["is_draft_model"],
        "standalone": ["is_draft_model"],
        "ngram": ["is_ngram"],
        "prompt_lookup": ["is_ngram"],
        "bigram": [],
    }


def test_registration_names_every_method_that_a_plugin_lacks():
    class Partial:
        is_eagle = False

        def is_mtp(self):
            return False

    registry = Registry()
    with pytest.raises(TypeError) as refused:
        registry.register("partial", Partial)
    named = set(str(refused.value).partition(": ")[2].split(", "))
    assert named == registry.required_methods - {"is_mtp"}
    assert {"is_eagle", "supports_cpu", "speculative_config"} <= named


def test_a_new_built_in_extends_the_methods_and_the_reserved_names():
    class Medusa(BuiltIn):
        name = "medusa"
        aliases = ("heads",)

        def is_medusa(self):
            return True

    Registry().register("heads", Complete)
    extended = Registry((*BUILT_INS, Medusa))
    with pytest.raises(ValueError, match="reserved"):
        extended.register("heads", Complete)
    with pytest.raises(TypeError, match=r"methods: is_medusa$"):
        extended.register("mine", Complete)


@pytest.mark.parametrize("name", ["mtp", "nextn", "NEXTN", "eagle3"])
def test_a_plugin_cannot_take_a_built_ins_name(name):
    with pytest.raises(ValueError, match="reserved"):
        Registry().register(name, Complete)


def test_two_plugins_cannot_share_a_name():
    registry = Registry()
    registry.register("mine", Complete)
    with pytest.raises(ValueError, match="already"):
        registry.register("mine", type("Other", (Complete,), {}))


def test_an_alias_reaches_vllm_under_its_own_name():
    assert speculative_config(method="NEXTN") == {"method": "mtp", "num_speculative_tokens": 1}


def test_a_config_selects_an_installed_plugin_which_checks_its_options(tmp_path):
    with example_plugin_installed(tmp_path):
        assert speculative_config(method="bigram")["model"] == "bigram_drafts.Proposer"
        with pytest.raises(EngineConfigError, match="no option depth"):
            speculative_config(method="bigram", depth=2)
        with pytest.raises(EngineConfigError, match=r"mean bigram\?"):
            speculative_config(method="bigrams")


def test_a_broken_plugin_fails_only_the_model_that_selects_it(tmp_path):
    entries = {"absent": "no_such_module:Plugin", "hollow": "builtins:object"}
    with entry_points_installed(tmp_path, {ENTRY_POINT_GROUP: entries}):
        assert speculative_config(method="ngram")["method"] == "ngram"
        with pytest.raises(EngineConfigError, match="no_such_module"):
            speculative_config(method="absent")
        with pytest.raises(EngineConfigError, match="lacks these methods: is_draft_model, "):
            speculative_config(method="hollow")


@pytest.mark.parametrize("name", ["dflash", "ngram_gpu"])
def test_a_plugin_keeps_a_name_that_a_later_built_in_took(name):
    registry = Registry()
    assert isinstance(registry.find(name), BuiltIn)
    registry.register(name, Complete)
    assert isinstance(registry.find(name), Complete)
