"""The test tokenizer with GLM's own template, which drops old reasoning unless told not to."""

import shutil

from tests.support.model_files import cache_folder, family_of, glm_files
from tests.support.shared import shared_path


def real_glm():
    template = shared_path("models/glm-4.7/chat_template.jinja").read_bytes()

    def build(folder):
        shutil.copytree(glm_files(), folder, dirs_exist_ok=True)
        (folder / "chat_template.jinja").write_bytes(template)

    return family_of(cache_folder("real-glm", template + glm_files().name.encode(), build))
