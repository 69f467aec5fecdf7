"""What the model behind a `ReplayedApi` was last shown."""

from tests.support.model_files import family_of
from tests.support.replayed_api import FOLDERS


def last_family(api):
    return family_of(FOLDERS[api.pipeline.generation.model]())


def prompt_of(api):
    return last_family(api).prompt(api.pipeline.conversation)


async def shown(api, request):
    """The prompt's text, for a request that must be accepted."""
    response = await request
    assert response.status_code == 200, response.text
    return last_family(api).vocabulary.decode(api.pipeline.prompt_ids)
