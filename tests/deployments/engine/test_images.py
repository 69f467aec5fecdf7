"""Images on a tiny LLaVA. vLLM expands its slots as it does Kimi K3's, which needs a GPU."""

import shutil
from io import BytesIO

import pytest
from msgspec.structs import replace
from PIL import Image
from safetensors.numpy import load_file, save_file

from guiderail.deployments.settings import EngineSettings
from guiderail.errors import RequestError
from guiderail.parsers.conversation import PlainPrompt
from tests.support.engines import engine_environment, request_for, run, running_engine
from tests.support.model_files import family_of, smollm2_files

SLOT, SLOT_ID, PATCHES = "<repo_name>", 3, 16


def image_file(colour, size=(40, 30), mode="RGB", kind="PNG"):
    file = BytesIO()
    Image.new(mode, size, colour).save(file, kind)
    return file.getvalue()


def decoded(*files, mode="RGB"):
    with engine_environment(EngineSettings(source="unused")):
        from guiderail.deployments.engine.image_slots import decode_images

    return [image.media for image in decode_images(files, mode)]


def test_transparency_is_kept_only_where_the_model_paints_its_own_background():
    clear = image_file((0, 0, 0, 0), mode="RGBA")
    assert decoded(clear)[0].getpixel((0, 0)) == (255, 255, 255)
    assert decoded(clear, mode=None)[0].mode == "RGBA"


def test_an_image_may_be_a_view_of_its_message():
    assert decoded(memoryview(image_file("red")))[0].getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize(
    "bad",
    [b"", b"not an image", image_file("red")[:60], image_file("red", kind="EPS")],
    ids=["empty", "text", "cut", "postscript"],
)
def test_a_bad_image_is_refused_by_its_number(bad):
    with pytest.raises(RequestError, match="Image 2 ") as refused:
        decoded(image_file("red", kind="JPEG"), bad)
    assert refused.value.param == "prompt"


def test_small_files_that_unpack_to_too_much_are_refused():
    with pytest.raises(RequestError, match="pixels"):
        decoded(*[image_file(0, (9000, 9000), mode="1")] * 7)


def tiny_llava(folder):
    import torch
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(
            **sizes, num_attention_heads=1, image_size=32, patch_size=8
        ),
        text_config=hf.LlamaConfig(
            **sizes, num_attention_heads=1, vocab_size=49152, max_position_embeddings=64
        ),
        image_token_index=SLOT_ID,
        image_seq_length=PATCHES,
    )
    hf.LlavaForConditionalGeneration(config).save_pretrained(folder)
    # vLLM reads the names that published checkpoints have.
    weights = load_file(folder / "model.safetensors").items()
    published = {n.replace("vision_tower.", "vision_tower.vision_model."): w for n, w in weights}
    save_file(published, folder / "model.safetensors", metadata={"format": "pt"})
    hf.LlavaProcessor(
        hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        hf.AutoTokenizer.from_pretrained(smollm2_files()),
        patch_size=8,
        vision_feature_select_strategy="default",
        image_token=SLOT,
        num_additional_image_tokens=1,
    ).save_pretrained(folder)
    shutil.copy(smollm2_files() / "generation_config.json", folder)
    return folder


@pytest.mark.slow
async def test_images_reach_the_model_and_count_against_its_context(tmp_path):
    family = family_of(tiny_llava(tmp_path))

    def asking(token_ids, *images):
        request = request_for(family, PlainPrompt(token_ids), max_tokens=4, logprobs=0)
        return replace(request, prepared=replace(request.prepared, images=images))

    prompt, red, blue = (500, SLOT_ID, 501), image_file("red"), image_file("blue")
    with running_engine(tmp_path) as engine:
        too_long = asking((500,) * 50 + prompt, red)
        (refusal,) = [reply async for reply in engine.generate(too_long)]
        assert refusal.code == "context_length_exceeded"
        assert f"has {52 + PATCHES} tokens" in refusal.message
        (refusal,) = [reply async for reply in engine.generate(asking(prompt, red, blue))]
        assert refusal.param == "prompt"

        first, second = (
            await run(engine, asking(prompt, red)),
            await run(engine, asking(prompt, memoryview(blue))),
        )
        assert first.admitted.prompt_tokens == 2 + PATCHES
        assert first.deltas[0].logprobs[0] != second.deltas[0].logprobs[0]
        resumed = replace(asking(prompt, red), generated=tuple(first.token_ids[:2]))
        assert (await run(engine, resumed)).token_ids == first.token_ids[2:]
