"""Tools that a client runs but does not describe, as their vendor's models know them by heart.

Each is shown as a function whose arguments are the fields that the vendor's SDK expects.
"""

from guiderail.parsers.dialects.client_json import Json


def _field(kind: str, description: str) -> Json:
    if kind.endswith("s"):
        return {"type": "array", "items": {"type": kind[:-1]}, "description": description}
    return {"type": kind, "description": description}


def _function(description: str, required: list[str], **fields: Json) -> Json:
    schema = {"type": "object", "properties": fields, "required": required}
    return {"description": description, "parameters": schema}


def _one_of(*words: str) -> Json:
    return {"type": "string", "enum": list(words)}


_TIMEOUT = _field("integer", "The most milliseconds to wait.")

RESPONSES_TOOLS = {
    "apply_patch": _function(
        "Creates, changes or deletes one file.",
        ["type", "path"],
        type=_one_of("create_file", "update_file", "delete_file"),
        path=_field("string", "Relative to the workspace."),
        diff=_field(
            "string",
            "For create_file, each line of the file with + before it. For update_file, hunks that "
            "each start with a line @@, in which a line starts with a space (kept), - (removed) or "
            "+ (added). Give three kept lines round a change, and no file headers or line numbers.",
        ),
    ),
    "shell": _function(
        "Runs shell commands in order, and gives the output and exit code of each.",
        ["commands"],
        commands=_field("strings", "Each is a whole command line."),
        timeout_ms=_TIMEOUT,
        max_output_length=_field("integer", "The most characters of output to give."),
    ),
    "local_shell": _function(
        "Runs a program, and gives its output.",
        ["command"],
        command=_field("strings", 'The program and its arguments, as in ["bash", "-lc", "ls"].'),
        working_directory=_field("string", "Where to run it."),
        env={"type": "object", "additionalProperties": {"type": "string"}},
        timeout_ms=_TIMEOUT,
    ),
    "tool_search": _function(
        "Finds further tools, and loads them.", ["query"], query=_field("string", "What is needed.")
    ),
}

_EDITS = ("view", "create", "str_replace", "insert")
_EDIT_FIELDS = {
    "path": _field("string", "Of the file, or for view also of a directory."),
    "view_range": _field("integers", "For view: the first and last line, from 1; -1 is the end."),
    "file_text": _field("string", "For create: the whole file."),
    "old_str": _field("string", "For str_replace: text that occurs in the file exactly once."),
    "new_str": _field("string", "For str_replace: what takes its place."),
    "insert_line": _field("integer", "For insert: the line to insert after; 0 is the start."),
}
_INSERT_TEXT = _field("string", "For insert: the text.")


def _editor(*commands: str, **fields: Json) -> Json:
    return _function(
        "Views, creates and edits text files.",
        ["command", "path"],
        **{"command": _one_of(*_EDITS, *commands)} | _EDIT_FIELDS | fields,
    )


_NEW_TEXT = _field("string", "For str_replace and insert: the new text.")

# The first whose key starts a tool's type describes it.
_ANTHROPIC_TOOLS = {
    "bash_": _function(
        "Runs a command in a bash session that keeps its state between calls.",
        [],
        command=_field("string", "The command line."),
        restart=_field("boolean", "Starts a fresh session, in place of running a command."),
    ),
    "text_editor_20241022": _editor("undo_edit", new_str=_NEW_TEXT),
    "text_editor_20250124": _editor("undo_edit", new_str=_NEW_TEXT),
    "text_editor_20250429": _editor(new_str=_NEW_TEXT),
    "text_editor_": _editor(insert_text=_INSERT_TEXT),
    "memory_": _function(
        "Keeps notes that outlast this conversation, as files under /memories. View that directory "
        "before you start a task, and record your progress there as you work.",
        ["command"],
        command=_one_of(*_EDITS, "delete", "rename"),
        **_EDIT_FIELDS,
        insert_text=_INSERT_TEXT,
        old_path=_field("string", "For rename, which takes no path."),
        new_path=_field("string", "For rename."),
    ),
}


def anthropic_tool(kind: str) -> Json | None:
    return next((tool for start, tool in _ANTHROPIC_TOOLS.items() if kind.startswith(start)), None)
