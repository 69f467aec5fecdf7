"""ChatML models, with calls as JSON between `<tool_call>` markers."""
