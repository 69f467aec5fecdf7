"""The glm47 family. Its prompt is the checkpoint's own template."""

from guiderail.parsers.family import TemplateFamily
from guiderail.parsers.glm47.grammar import turn_constraint
from guiderail.parsers.glm47.output import MARKERS, GlmParser


class Glm47(TemplateFamily):
    name = "glm47"
    markers = ("<|observation|>", *MARKERS)
    grammar = turn_constraint
    reader = GlmParser
